"""The client, credentials, region and endpoint that a URL selects."""

import datetime
import json
import pickle
import re
import time
from unittest import mock

import google.auth
import pytest
from botocore.credentials import RefreshableCredentials

from grain_packing._src.io import clients, credentials
from grain_packing._src.io.urls import Url, redact_urls
from tests.io.test_remote import TOKENS, inject_faults, open_file, read_token

AWS_KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}
PROFILE_KEYS = "aws_access_key_id=dummy\naws_secret_access_key=dummy-secret\n"


@pytest.fixture(autouse=True)
def bucket(tmp_path, server):
    (tmp_path / "corpus").mkdir()
    TOKENS.tofile(tmp_path / "corpus" / "a.bin")


@pytest.fixture
def write_profile(tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "config").write_text(f"[profile work]\n{text}")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "work")

    return write


def create_store(url, **options):
    """Returns obstore's client. This sends no request."""
    return clients.get_client(Url.parse(url, options)).get_store()


@pytest.mark.parametrize(
    "host",
    [
        "corpus.s3.us-west-2.amazonaws.com",
        "s3.us-west-2.amazonaws.com",
        "account.r2.cloudflarestorage.com",
        "account.blob.core.windows.net",
    ],
)
def test_https_url_of_cloud_selects_http_client(host):
    signed_url = f"https://{host}/corpus/a.bin?sig=a%2Fb&expires=9"
    assert create_store(signed_url).url == signed_url
    for options in {}, {"skip_signature": True}:
        store = create_store(f"https://{host}/corpus/a.bin", **options)
        assert (type(store).__name__, store.url) == ("HTTPStore", f"https://{host}/")


def test_https_url_rejects_cloud_credentials():
    with pytest.raises(ValueError, match=r"access_key_id.*Pass a gs://, s3://"):
        create_store("https://corpus.s3.amazonaws.com/a.bin", **AWS_KEYS)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("abfss://corpus@account.dfs.core.windows.net/a.bin", {}),
        ("abfs://corpus@account.dfs.core.windows.net/a.bin", {}),
        ("az://corpus@account.blob.core.windows.net/a.bin", {}),
        ("az://corpus/a.bin", {"account_name": "account"}),
    ],
)
def test_azure_url_selects_account_and_container(url, options):
    config = create_store(url, skip_signature=True, **options).config
    assert (config["account_name"], config["container_name"]) == ("account", "corpus")
    assert Url.parse(url, options).name == url
    assert redact_urls("az://user:secret@corpus/a.bin") == "az://corpus/a.bin"


def test_request_payer_is_sent(server):
    open_file("s3://corpus/a.bin", endpoint=server.url, request_payer=True, **AWS_KEYS)
    assert "x-amz-request-payer: requester" in server.request_text


@pytest.mark.parametrize(
    "endpoint_text",
    ["endpoint_url={}", "services=local\n[services local]\ns3=\n  endpoint_url={}"],
)
def test_profile_sets_region_and_endpoint(endpoint_text, write_profile, server):
    write_profile(f"{PROFILE_KEYS}region=eu-west-1\n{endpoint_text.format(server.url)}")
    config = create_store("s3://corpus").config
    assert (config["region"], config["endpoint"]) == ("eu-west-1", server.url)
    options = {"aws_region": "eu-north-1", "endpoint_url": f"{server.url}/other"}
    config = create_store("s3://corpus", config=options).config
    assert [config["region"], config["endpoint"]] == [*options.values()]


@pytest.mark.parametrize(
    "rejection", [(301, b""), (400, b"<Code>AuthorizationHeaderMalformed</Code>")]
)
def test_bucket_in_another_region_is_found(rejection, server, monkeypatch):
    def check_region(path):
        if "/eu-west-1/s3/" in server.request_text:
            return None
        is_lookup = server.request_text.startswith("HEAD")
        status, body = (403, b"") if is_lookup else rejection
        return status, {"x-amz-bucket-region": "eu-west-1"}, body

    server.fault = check_region
    file = open_file("s3://corpus/a.bin", endpoint=server.url, **AWS_KEYS)
    assert read_token(file) == 5000
    # A worker process starts without the corrected client.
    monkeypatch.setattr(clients, "_REGISTRY", clients._Registry())
    assert read_token(pickle.loads(pickle.dumps(file))) == 5000


def test_redirect_without_region_raises(server):
    server.fault = lambda path: (301, {}, b"")
    with pytest.raises(OSError, match="incorrectly configured region"):
        open_file("s3://corpus/a.bin", endpoint=server.url, **AWS_KEYS)


@pytest.mark.parametrize("url", ["s3://corpus/a.bin", "gs://corpus/a.bin"])
def test_missing_credentials_raise_permission_error(url):
    with pytest.raises(PermissionError, match=r"No \w+ credentials.*skip_signature"):
        create_store(url)


@pytest.mark.parametrize("lifetime", [3, 60, 900, 3600])
def test_aws_credentials_are_cached_for_part_of_their_life(lifetime):
    now = datetime.datetime.now(datetime.UTC)
    expiry = now + datetime.timedelta(seconds=lifetime)
    values = {"access_key": "a", "secret_key": "b", "token": "c"}
    refresh = lambda: values | {"expiry_time": expiry.isoformat()}  # noqa: E731
    aws_credentials = RefreshableCredentials(
        *values.values(), expiry, refresh, "test", time_fetcher=lambda: now
    )
    expires_at = credentials.AwsCredentialProvider(aws_credentials)()["expires_at"]
    later = datetime.datetime.now(datetime.UTC)
    assert (expires_at - now).total_seconds() >= lifetime / 8
    assert (expires_at - later).total_seconds() <= lifetime / 2


def test_credential_process_is_run_again_before_expiry(tmp_path, write_profile, server):
    def issue_token(token):
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
        keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": token}
        values = {"Version": 1, "Expiration": expiry.isoformat(), **keys}
        (tmp_path / "token").write_text(json.dumps(values))

    write_profile(f"credential_process=cat {tmp_path / 'token'}")
    issue_token("first-token")
    with mock.patch.object(credentials, "_LIFETIME_BOUNDS_SECONDS", [0.01]):
        file = open_file("s3://corpus/a.bin", endpoint=server.url)
        assert "first-token" in server.request_text
        issue_token("second-token")
        time.sleep(0.01)
        assert read_token(file) == 5000
    assert "second-token" in server.request_text


def test_failed_refresh_is_retried_only_after_construction(server):
    token = {
        **AWS_KEYS,
        "expires_at": datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC),
    }
    outcomes = iter([None, token, None, token, token])

    def provide_credentials():
        return next(outcomes) or 1 / 0

    options = {"endpoint": server.url, "credential_provider": provide_credentials}
    with pytest.raises(PermissionError, match="ZeroDivisionError"):
        open_file("s3://corpus/a.bin", **options)
    file = open_file("s3://corpus/a.bin", **options)
    inject_faults(server, [(400, {}, b"<Code>ExpiredToken</Code>")])
    assert read_token(file) == 5000


@pytest.fixture
def federated_credentials(tmp_path, server, monkeypatch):
    """Google default credentials whose token exchange goes to `server`."""
    (tmp_path / "subject").write_text("subject-token")
    values = {
        "type": "external_account",
        "audience": "dummy-audience",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{server.url}/token",
        "credential_source": {"file": str(tmp_path / "subject")},
    }
    (tmp_path / "adc.json").write_text(json.dumps(values))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "adc.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "dummy-project")
    reply = mock.Mock(
        status=200, data=b'{"access_token": "exchanged", "expires_in": 3600}'
    )
    with mock.patch(
        "google.auth.transport.requests.Request.__call__", return_value=reply
    ):
        yield


def test_federated_google_credentials_sign_requests(federated_credentials, server):
    assert read_token(open_file("gs://corpus/a.bin", base_url=server.url)) == 5000
    assert "authorization: Bearer exchanged" in server.request_text


def test_public_gcs_bucket_ignores_default_credentials(federated_credentials, server):
    with mock.patch.object(google.auth, "default", side_effect=AssertionError):
        open_file("gs://corpus/a.bin", base_url=server.url, skip_signature=True)
    assert not re.search("authorization", server.request_text, re.IGNORECASE)

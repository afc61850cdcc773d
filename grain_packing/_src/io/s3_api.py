"""The two requests that obstore cannot make: a bucket's region and a raw listing."""

from typing import Any

from grain_packing._src.io import credentials
from grain_packing._src.io.urls import Url

_GCS_ENDPOINT = "https://storage.googleapis.com"
_REGION_TIMEOUT_SECONDS = 5


def request_bucket_region(store: Any) -> str | None:
    """Returns the region of an S3 store's bucket, which even a rejection states."""
    import requests

    # boto3's `head_bucket` recurses without end if a redirect names no region.
    endpoint = _create_s3_client(store, is_signed=False).meta.endpoint_url
    url = f"{endpoint.rstrip('/')}/{store.config['bucket']}"
    try:
        reply = requests.head(url, timeout=_REGION_TIMEOUT_SECONDS)
    except requests.RequestException:
        return None
    return reply.headers.get("x-amz-bucket-region")


def list_raw_keys(store: Any, directory: Url) -> list[str] | None:
    """Returns the unparsed keys under `directory`, or None if they are unavailable."""
    from botocore import exceptions

    prefix = f"{directory.key}/" if directory.key else ""
    arguments = {"Bucket": store.config.get("bucket"), "Prefix": prefix}
    if directory.is_s3:
        is_signed = not credentials.is_anonymous(store.config, "AWS_SKIP_SIGNATURE")
        client = _create_s3_client(store, is_signed)
        if store.config.get("request_payer") == "true":
            arguments["RequestPayer"] = "requester"
    elif directory.is_gcs:
        client = _create_gcs_client(store)
    else:
        return None
    try:
        pages = client.get_paginator("list_objects_v2").paginate(**arguments)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]
    except (exceptions.ClientError, exceptions.BotoCoreError):
        return None


def _create_s3_client(store: Any, is_signed: bool) -> Any:
    config = store.config
    keys = {}
    if is_signed:
        values = store.credential_provider() if store.credential_provider else config
        keys = {
            "aws_access_key_id": values.get("access_key_id"),
            "aws_secret_access_key": values.get("secret_access_key"),
            "aws_session_token": values.get("token") or values.get("session_token"),
        }
    region = config.get("region") or config.get("default_region")
    return _create_client(config.get("endpoint"), region, keys)


def _create_gcs_client(store: Any) -> Any:
    """GCS lists with the same protocol as S3, but takes a bearer token."""
    config = store.config
    endpoint = config.get("base_url", _GCS_ENDPOINT)
    client = _create_client(endpoint, "auto", {})
    provider = store.credential_provider
    token = provider()["token"] if provider else config.get("bearer_token")

    def add_token(request: Any, **_: Any) -> None:
        request.headers["Authorization"] = f"Bearer {token}"

    if token and not credentials.is_anonymous(config, "GOOGLE_SKIP_SIGNATURE"):
        client.meta.events.register("before-send", add_token)
    return client


def _create_client(endpoint: str | None, region: str, keys: dict[str, Any]) -> Any:
    from botocore import UNSIGNED, config, session

    client_config = config.Config(signature_version="s3v4" if keys else UNSIGNED)
    return session.Session().create_client(
        "s3", region, endpoint_url=endpoint, config=client_config, **keys
    )

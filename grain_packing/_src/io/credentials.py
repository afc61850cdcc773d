"""Finds credentials, regions and endpoints as the clouds' own libraries do.

obstore ignores AWS profiles and SSO, and rejects federated Google credentials.
"""

import datetime
import os
import re
from typing import Any

from grain_packing._src.core import errors
from grain_packing._src.core.concurrency import Mutex
from grain_packing._src.io.urls import Url

_S3_CREDENTIAL_OPTIONS = {"access_key_id", "role_arn", "credential_provider"}
_GCS_CREDENTIAL_OPTIONS = {
    "bearer_token",
    "credential_provider",
    "service_account",
    "service_account_key",
    "service_account_path",
}
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# boto3 reveals only whether credentials expire within a given time, so these are tried.
_LIFETIME_BOUNDS_SECONDS = [2.0**exponent for exponent in range(10, -4, -1)]


def complete_options(url: Url) -> dict[str, Any]:
    """Returns the options of `url`, and those that the environment implies."""
    options = {key: value for key, value in url.options.items() if value is not None}
    options |= options.pop("config", {})
    if url.is_s3:
        return _complete_s3_options(url, _remove_prefix("aws_", options))
    if url.is_gcs:
        return _complete_gcs_options(url, _remove_prefix("google_", options))
    return options


def _remove_prefix(prefix: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns `options` under their short names, which obstore accepts too."""
    pattern = re.compile(f"^{prefix}(?!endpoint_url_s3)")
    return {pattern.sub("", key.lower()): value for key, value in options.items()}


def is_anonymous(options: dict[str, Any], variable_name: str) -> bool:
    value = options.get("skip_signature", os.environ.get(variable_name))
    return str(value).lower() in ("1", "on", "true", "y", "yes")


def _complete_s3_options(url: Url, options: dict[str, Any]) -> dict[str, Any]:
    from botocore import configprovider, exceptions, session

    aws_session = session.Session()
    try:
        if not options.keys() & {"region", "default_region"}:
            region = aws_session.get_config_variable("region")
            options["region"] = os.environ.get("AWS_REGION") or region or "us-east-1"
        has_endpoint = options.keys() & {"endpoint", "endpoint_url"}
        is_ignored = aws_session.get_config_variable("ignore_configured_endpoint_urls")
        if not (has_endpoint or is_ignored or "AWS_ENDPOINT" in os.environ):
            configs = (aws_session.full_config, aws_session.get_scoped_config())
            provider = configprovider.ConfiguredEndpointProvider(*configs, "s3")
            if endpoint := provider.provide():
                options["endpoint"] = endpoint
        has_credentials = options.keys() & _S3_CREDENTIAL_OPTIONS
        if has_credentials or is_anonymous(options, "AWS_SKIP_SIGNATURE"):
            return options
        if aws_credentials := aws_session.get_credentials():
            provider = AwsCredentialProvider(aws_credentials)
            return options | {"credential_provider": provider}
        cause = "None are configured."
    except exceptions.BotoCoreError as error:
        cause = str(error)
    raise _make_login_error("AWS", url, cause)


class AwsCredentialProvider:
    """Gives obstore boto3's credentials, for at most half of their remaining life."""

    # obstore's default would ask again every 0.1 s during the last 5 minutes.
    refresh_threshold = datetime.timedelta(0)

    def __init__(self, aws_credentials: Any) -> None:
        self._credentials = aws_credentials
        self._mutex = Mutex()

    def __call__(self) -> dict[str, Any]:
        return self._mutex.run(self._get_credentials)

    def _get_credentials(self) -> dict[str, Any]:
        from botocore.credentials import RefreshableCredentials

        frozen = self._credentials.get_frozen_credentials()
        expires_at = None
        if isinstance(self._credentials, RefreshableCredentials):
            expires_within = self._credentials.refresh_needed
            bounds = (s for s in _LIFETIME_BOUNDS_SECONDS if not expires_within(s))
            lifetime = datetime.timedelta(seconds=next(bounds, 0))
            expires_at = datetime.datetime.now(datetime.UTC) + lifetime / 2
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": expires_at,
        }


def _complete_gcs_options(url: Url, options: dict[str, Any]) -> dict[str, Any]:
    variable_names = {
        name.removeprefix("GOOGLE_").lower()
        for name in os.environ
        if name.startswith("GOOGLE_") or name == "SERVICE_ACCOUNT"
    }
    if (options.keys() | variable_names) & _GCS_CREDENTIAL_OPTIONS:
        return options
    if is_anonymous(options, "GOOGLE_SKIP_SIGNATURE"):
        # The token is never sent. Without one, obstore parses the default credentials.
        return options | {"bearer_token": "unused"}

    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    auth: Any = google.auth
    try:
        if path := options.pop("application_credentials", None):
            found, _ = auth.load_credentials_from_file(path, _GOOGLE_SCOPES)
        else:
            found, _ = auth.default(_GOOGLE_SCOPES)
        return options | {"credential_provider": GoogleCredentialProvider(found)}
    except auth.exceptions.GoogleAuthError as error:
        cause = str(error)
    raise _make_login_error("Google", url, cause)


def _make_login_error(cloud_name: str, url: Url, cause: str) -> errors.StorageError:
    return errors.ForbiddenFileError(
        f"No {cloud_name} credentials were found for {url.name!r}. Log in, or for a "
        "public bucket pass storage_options={'skip_signature': True}: "
        f"{url.redact_secrets(cause)}"
    )

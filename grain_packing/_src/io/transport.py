"""Makes one attempt at a request, and converts its errors to redacted ones."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

from grain_packing._src.core import errors
from grain_packing._src.io.clients import Client, describe_error, import_obstore
from grain_packing._src.io.scheduler import Request, RetryableError
from grain_packing._src.io.urls import Url

# obstore has one exception type for all of these, so its messages are matched.
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CONNECTION_ERROR = re.compile(r"HttpError \{\s+kind:")
_WRONG_REGION = re.compile(
    "redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint"
)
_REFRESH_ERROR = re.compile(r"External \w+ credential provider|<Code>ExpiredToken<")

# Takes obstore's client, and returns the reply.
type Operation = Callable[[Any], Awaitable[Any]]


class InvalidKeyError(ValueError):
    """obstore rejects a key with an empty, "." or ".." segment, even in a listing."""


def make_request(
    url: Url, client: Client, operation: Operation, size: int, *, is_opening: bool
) -> Request:
    send = functools.partial(_send_attempt, url, client, operation, is_opening)
    return Request(client.endpoint, send, size, is_opening)


async def _send_attempt(
    url: Url, client: Client, operation: Operation, is_opening: bool
) -> Any:
    region = client.region
    try:
        return await operation(client.get_store())
    except (import_obstore().exceptions.BaseError, FileNotFoundError) as error:
        # A thread of the client that drops `error` without the GIL releases it only at
        # the next request. Its traceback would keep the callers' frames alive.
        converted_error = _convert_error(url, error.with_traceback(None))
        message = str(error)
    # Raised outside the handler, so that no chained exception exposes the URL.
    if url.is_s3 and _WRONG_REGION.search(message) and client.correct_region(region):
        return await _send_attempt(url, client, operation, is_opening)
    match = _STATUS.search(message)
    status = int(match[1]) if match else None
    if status is None:
        is_retryable = bool(_CONNECTION_ERROR.search(message))
    else:
        is_retryable = status >= 500 or status in (408, 429)
    # Credentials that once worked are retried, since their issuer has outages too.
    if is_retryable or (not is_opening and _REFRESH_ERROR.search(message)):
        raise RetryableError(converted_error, status)
    raise converted_error


def _convert_error(url: Url, error: Exception) -> Exception:
    types = import_obstore().exceptions
    cause = describe_error(url, error)
    if isinstance(error, FileNotFoundError):
        return errors.MissingFileError(
            f"The file {url.name!r} does not exist. Check its URL: {cause}"
        )
    if isinstance(error, types.PermissionDeniedError | types.UnauthenticatedError):
        return errors.ForbiddenFileError(
            f"Access to {url.name!r} is denied. Check the credentials, or whether a "
            f"signature has expired: {cause}"
        )
    if isinstance(error, types.InvalidPathError):
        return InvalidKeyError(
            f"The directory {url.name!r} cannot be listed. Rename this key, or pass a "
            f"list of files: {cause}"
        )
    if "416 Range" in cause:
        changed_file_error = errors.make_changed_file_error(url.name)
        return errors.StorageError(f"{changed_file_error} {cause}")
    return errors.StorageError(
        f"The file {url.name!r} cannot be read. Check the service, and retry: {cause}"
    )

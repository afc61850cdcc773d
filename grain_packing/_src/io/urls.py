"""Parses URLs and their storage options, and redacts the secrets in both."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib import parse

_QUERY = re.compile(r"\?[^\s\"')]*=[^\s\"')]*")
# In an Azure URL, the part before "@" is the container and not a secret.
_AZURE_CONTAINER = re.compile(r"(?:az|abfss?)://[^\s/@:]*@")
_USER_INFO = re.compile(rf"({_AZURE_CONTAINER.pattern})|(://)[^\s/@]*@")
# Options that configure the connection. Any other string may be a secret.
_PUBLIC_OPTIONS = re.compile("endpoint|base_url|region|timeout")
# Shorter values are flags, and redacting them would remove parts of words.
_MIN_SECRET_LENGTH = 6


class Url(NamedTuple):
    """A client is created for `root` with `options`, and `key` is a path under it."""

    root: str
    key: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return repr(self.name)

    @classmethod
    def parse(cls, text: str, options: Mapping[str, Any]) -> "Url":
        path, query = split_query(text)
        scheme, _, rest = path.partition("://")
        authority, _, key = rest.partition("/")
        if is_http(text):
            # A signature is valid for one path, and only a client's root can carry it.
            if query:
                return cls(text, "", options)
            return cls(f"{scheme}://{authority}", parse.unquote(key), options)
        user_info, _, bucket = authority.rpartition("@")
        if _AZURE_CONTAINER.match(text):
            user_info, bucket = "", authority
        scheme = "gs" if scheme == "gcs" else scheme
        embedded_options = _parse_embedded_options(scheme, user_info, query)
        return cls(f"{scheme}://{bucket}", key, {**embedded_options, **options})

    @property
    def name(self) -> str:
        root = redact_urls(self.root)
        return f"{root}/{self.key}" if self.key else root

    @property
    def origin(self) -> str:
        """The scheme and the host or bucket."""
        return "/".join(self.root.split("/")[:3])

    @property
    def is_s3(self) -> bool:
        return self.root.startswith(("s3://", "s3a://"))

    @property
    def is_gcs(self) -> bool:
        return self.root.startswith("gs://")

    def redact_secrets(self, text: str) -> str:
        query = parse.parse_qsl(split_query(self.root)[1][1:])
        for secret in _iterate_secrets({**dict(query), **self.options}):
            text = text.replace(secret, "...").replace(parse.quote(secret, ""), "...")
        return redact_urls(text)


def is_url(path: str) -> bool:
    return "://" in path


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def split_query(path: str) -> tuple[str, str]:
    """Splits `path` before the "?" of its query. Any other "?" is a wildcard."""
    base, separator, query = path.partition("?")
    if is_http(path) or (is_url(path) and re.match(r"\w+=", query)):
        return base, separator + query
    return path, ""


def redact_urls(text: str) -> str:
    """Returns `text` without the queries and credentials of the URLs in it."""
    return _USER_INFO.sub(r"\1\2", _QUERY.sub("", text)) if is_url(text) else text


def _parse_embedded_options(scheme: str, user_info: str, query: str) -> dict[str, Any]:
    """Converts the settings in a pyarrow-style URI to obstore options."""
    options: dict[str, Any] = dict(parse.parse_qsl(query[1:]))
    protocol = options.pop("scheme", "https")
    endpoint = options.pop("endpoint_override", None)
    if endpoint is not None:
        key = "base_url" if scheme == "gs" else "endpoint"
        options[key] = endpoint if is_url(endpoint) else f"{protocol}://{endpoint}"
    if user_info == "anonymous":
        options["skip_signature"] = True
    elif user_info:
        key_id, _, secret = map(parse.unquote, user_info.partition(":"))
        options |= {"access_key_id": key_id, "secret_access_key": secret}
    return options


def _iterate_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _iterate_secrets(value)
        is_long_string = isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH
        if is_long_string and not _PUBLIC_OPTIONS.search(key.lower()):
            yield value

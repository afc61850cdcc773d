"""Selects and shares obstore's clients, within one budget of sockets per process.

Clients are created in each process, and never pickled.
"""

import functools
import importlib
import weakref
from typing import Any, NamedTuple

from grain_packing._src.core.concurrency import Mutex
from grain_packing._src.io import credentials, s3_api
from grain_packing._src.io.endpoint import Endpoint, RetryPolicy
from grain_packing._src.io.urls import Url, is_http

_MAX_CONCURRENT_REQUESTS = 320
# A public bucket's https:// URL is read as plain HTTP, where these have no effect.
_IGNORED_HTTP_OPTIONS = ("skip_signature", "region")


class SocketBudget(NamedTuple):
    """The process's limits on requests in flight and on idle sockets."""

    request_count: int
    idle_count: int


def get_socket_budget() -> SocketBudget:
    """Leaves about 40% of `RLIMIT_NOFILE` to the rest of the program."""
    # Imported lazily, since Windows has no such module.
    import resource

    file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if file_limit == resource.RLIM_INFINITY:
        file_limit = 2**20
    request_count = min(_MAX_CONCURRENT_REQUESTS, file_limit * 5 // 16)
    return SocketBudget(request_count, file_limit // 4)


def import_obstore() -> Any:
    return import_remote_extra("obstore")


@functools.cache
def import_remote_extra(module_name: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise ImportError(
            f"Reading from a URL needs {module_name}, from the `remote` extra of "
            'grain_packing: pip install ".[remote]"'
        ) from None


class Client:
    """The connections to one bucket, HTTP host or signed URL."""

    def __init__(self, url: Url, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._url = url
        self._options = credentials.complete_options(url)
        self._store: Any = None
        self._max_idle_sockets = 0

    def get_store(self) -> Any:
        """Returns obstore's client. Creating one takes about 6 ms."""
        store = self._store
        if store is None or self._max_idle_sockets != _REGISTRY.max_idle_sockets:
            self._max_idle_sockets = _REGISTRY.max_idle_sockets
            store = self._store = self._create_store()
        return store

    def close_idle_sockets(self) -> None:
        self._store = None

    @property
    def region(self) -> str | None:
        return self._options.get("region")

    def correct_region(self, rejected_region: str | None) -> bool:
        """Returns whether S3 names another region, which is then used from now on.

        It blocks the event loop, so that concurrent rejections cause one lookup.
        """
        if self.region == rejected_region:
            region = s3_api.request_bucket_region(self.get_store())
            if region not in (None, rejected_region):
                self._options["region"] = region
                self._store = None
        return self.region != rejected_region

    def _create_store(self) -> Any:
        obstore = import_obstore()
        options = dict(self._options)
        options["client_options"] = {
            # Plain HTTP is used only if the user's URL or endpoint specifies it.
            "allow_http": True,
            "pool_max_idle_per_host": str(self._max_idle_sockets),
            **(options.get("client_options") or {}),
        }
        # The scheduler retries, since it must see each failure to adapt.
        options["retry_config"] = {"max_retries": 0}
        create_store = obstore.store.from_url
        if is_http(self._url.root):
            # `from_url` would select a cloud client by host name, and drop the query.
            create_store = obstore.store.HTTPStore.from_url
            for name in _IGNORED_HTTP_OPTIONS:
                options.pop(name, None)
        try:
            return create_store(self._url.root, **options)
        except (obstore.exceptions.BaseError, TypeError, ValueError) as error:
            cause = describe_error(self._url, error)
        raise ValueError(
            f"Cannot create a client for {self._url.name!r}: {cause}. Pass a gs://, "
            "s3:// or az:// URL with storage_options that obstore's `from_url` "
            "accepts, or an http(s):// URL with only client_options and retry_config."
        )


def describe_error(url: Url, error: Exception) -> str:
    # obstore appends a debug dump of the same error to its message.
    return url.redact_secrets(str(error).partition("Debug source")[0].strip())


class _Registry:
    """The clients that some file still uses.

    Attributes:
        max_idle_sockets: Each client's share of the budget.
    """

    def __init__(self) -> None:
        self.max_idle_sockets = 0
        self._clients = weakref.WeakValueDictionary[tuple[str, str], Client]()
        self._endpoints = weakref.WeakValueDictionary[tuple[str, str], Endpoint]()
        # Keeps a client alive between listing a directory and opening its files.
        self._newest_client: Client | None = None

    def get_client(self, url: Url) -> Client:
        options_key = repr(url.options)
        client = self._clients.get((url.root, options_key))
        if client is None:
            import_obstore()
            policy = RetryPolicy.parse(url.options.get("retry_config") or {})
            endpoint_key = (url.origin, options_key)
            endpoint = self._endpoints.setdefault(endpoint_key, Endpoint(policy))
            client = self._newest_client = Client(url, endpoint)
            self._clients[url.root, options_key] = client
            self._divide_idle_sockets()
        return client

    def _divide_idle_sockets(self) -> None:
        # A new share recreates each store, so it changes only at powers of two.
        shift = (len(self._clients) - 1).bit_length()
        share = min(get_socket_budget().idle_count >> shift, _MAX_CONCURRENT_REQUESTS)
        if share != self.max_idle_sockets:
            self.max_idle_sockets = share
            for client in list(self._clients.values()):
                client.close_idle_sockets()


_REGISTRY = _Registry()
_REGISTRY_MUTEX = Mutex()


def get_client(url: Url) -> Client:
    """Returns the client that all files with this root and these options share."""
    return _REGISTRY_MUTEX.run(_REGISTRY.get_client, url)

"""Opens, lists and reads files in S3, GCS or Azure, or on an HTTP server."""

import dataclasses
import functools
import itertools
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import xxhash

from grain_packing._src.core import errors
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.prefetch import map_result
from grain_packing._src.core.spans import Spans
from grain_packing._src.io import clients, s3_api
from grain_packing._src.io.event_loop import RequestBatch
from grain_packing._src.io.scheduler import Request, RetryableError
from grain_packing._src.io.transport import InvalidKeyError, Operation, make_request
from grain_packing._src.io.urls import Url

# A longer span is split into concurrent requests.
_MAX_REQUEST_BYTES = 2**22
# A request for a replica's head may reach another replica.
_MAX_HEAD_REQUESTS = 3
_RANGE_ERROR = re.compile(r"status code: 416|source: (NotPartial|\w*Range)")
_INVALID_KEY = re.compile(r"//|(^|/)\.\.?(/|$)")
_HADOOP_MARKER_SUFFIX = "_$folder$"


@dataclasses.dataclass(eq=False)
class RemoteFile:
    """An object as it was when first opened. Each read checks that it is unchanged.

    Attributes:
        url: The location. It may hold secrets, so only its `name` may be shown.
        size: The size in bytes.
        version: The ETag, or the modification time if there is none.
        open_time: When it was opened, in seconds since the epoch.
        head_size: The number of leading bytes that `head_hash` covers.
        head_hash: The hash of those bytes.
        replica_versions: Other versions that were verified to be the same file.
    """

    url: Url
    size: int
    version: str
    open_time: float
    head_size: int
    head_hash: int
    replica_versions: tuple[str, ...] = ()
    is_remote: ClassVar[bool] = True

    def __reduce__(self) -> tuple[Any, ...]:
        fields = dataclasses.fields(self)
        return RemoteFile, tuple(getattr(self, field.name) for field in fields)

    @property
    def name(self) -> str:
        return self.url.name

    @property
    def file_version(self) -> str:
        return f"{self.size} {self.version}"

    @locked_cached_property
    def client(self) -> clients.Client:
        return clients.get_client(self.url)

    def read(self, offset: int, size: int) -> Array:
        span = Spans(None, np.array([offset]), np.array([size]))
        return submit_read([self], span).result()

    async def request_range(self, offset: int, size: int, store: Any) -> Any:
        meta, data = await _get_range(store, self.url, offset, size)
        if meta["size"] != self.size or len(data) != size:
            raise errors.make_changed_file_error(self.name)
        version = _get_version(meta)
        if version != self.version and version not in self.replica_versions:
            await self._verify_replica(meta, store)
        return data

    async def _verify_replica(self, meta: Mapping[str, Any], store: Any) -> None:
        """Raises unless the version in `meta` is a copy of the one that was opened."""
        # A later write may have changed only bytes beyond the head.
        if meta["last_modified"].timestamp() > self.open_time:
            raise errors.make_changed_file_error(self.name)
        version = _get_version(meta)
        for _ in range(_MAX_HEAD_REQUESTS):
            head_meta, head = await _get_range(store, self.url, 0, self.head_size)
            if xxhash.xxh3_64_intdigest(head) != self.head_hash:
                raise errors.make_changed_file_error(self.name)
            if _get_version(head_meta) == version:
                self.replica_versions = tuple({*self.replica_versions, version})
                return
        raise RetryableError(errors.make_changed_file_error(self.name), status=206)


def open_files(urls: Sequence[Url], head_bytes: int) -> list[tuple[RemoteFile, bytes]]:
    """Returns each file and its first `head_bytes` bytes, with one request per file."""
    if not urls:
        return []
    for url in urls:
        if _INVALID_KEY.search(url.key):
            raise InvalidKeyError(
                f"The key of {url.name!r} has an empty, '.' or '..' segment, which the "
                "storage client cannot request. Rename the file, or correct its URL."
            )
    file_clients = list(map(clients.get_client, urls))
    requests = []
    for url, client in zip(urls, file_clients):
        operation = functools.partial(_open_file, url, head_bytes)
        request = make_request(url, client, operation, head_bytes, is_opening=True)
        requests.append(request)
    opened = RequestBatch(requests).result()
    for (file, _), client in zip(opened, file_clients):
        file.client = client
    return opened


async def _open_file(url: Url, head_bytes: int, store: Any) -> tuple[RemoteFile, bytes]:
    try:
        # A signed URL permits only GET, so this also replaces a HEAD request.
        meta, head = await _get_range(store, url, 0, head_bytes)
    except clients.import_obstore().exceptions.BaseError as error:
        if not _RANGE_ERROR.search(str(error.with_traceback(None))):
            raise
        meta = None
    if meta is None:
        # An empty file has no valid range, and some servers reject one past the end.
        reply = await store.get_async(url.key)
        meta = reply.meta
        if meta["size"] > head_bytes:
            raise errors.StorageError(
                f"The server of {url.name!r} does not support range requests for it. "
                "Use a server that does, or download the file."
            )
        head = await reply.bytes_async()
    head_fields = (len(head), xxhash.xxh3_64_intdigest(head))
    file = RemoteFile(url, meta["size"], _get_version(meta), time.time(), *head_fields)
    return file, bytes(head)


async def _get_range(store: Any, url: Url, offset: int, size: int) -> tuple[Any, Any]:
    """Returns the object's metadata and the bytes."""
    reply = await store.get_async(url.key, options={"range": (offset, offset + size)})
    return reply.meta, await reply.bytes_async()


def _get_version(meta: Mapping[str, Any]) -> str:
    return meta["e_tag"] or str(meta["last_modified"])


def submit_read(files: Sequence[RemoteFile], spans: Spans) -> Pending[Array]:
    """Submits the read of byte `spans` of `files`. The result concatenates them."""
    starts, sizes = spans.start.tolist(), spans.size.tolist()
    file_indices = [0] * len(sizes) if spans.buffer is None else spans.buffer.tolist()
    requests = []
    for file_index, start, size in zip(file_indices, starts, sizes):
        for offset in range(start, start + size, _MAX_REQUEST_BYTES):
            request_size = min(_MAX_REQUEST_BYTES, start + size - offset)
            requests.append(_make_read_request(files[file_index], offset, request_size))
    return map_result(_join_replies, RequestBatch(requests))


def _make_read_request(file: RemoteFile, offset: int, size: int) -> Request:
    operation = functools.partial(file.request_range, offset, size)
    return make_request(file.url, file.client, operation, size, is_opening=False)


def _join_replies(replies: list[Any]) -> Array:
    return np.frombuffer(b"".join(replies), np.uint8)


def list_keys(directory: Url) -> list[str]:
    """Returns the keys of all files under `directory`, without directory markers."""
    client = clients.get_client(directory)

    def send_all(operations: list[Operation]) -> list[Any]:
        make = functools.partial(make_request, directory, client, is_opening=True)
        return RequestBatch([make(operation, 0) for operation in operations]).result()

    try:
        (listing,) = send_all([lambda s: s.list(directory.key or None).collect_async()])
    except InvalidKeyError:
        # One key with "//" fails obstore's whole listing.
        raw_keys = s3_api.list_raw_keys(client.get_store(), directory)
        if raw_keys is None:
            raise
        keys = [key for key in raw_keys if not key.endswith("/")]
    else:
        # obstore removes a marker's final "/", so that it resembles an empty file.
        keys = [meta["path"] for meta in listing if meta["size"]]
        parents = {meta["path"].rpartition("/")[0] for meta in listing}
        empty_keys = {meta["path"] for meta in listing if not meta["size"]}
        candidates = sorted(empty_keys.difference(keys, parents))
        are_files = send_all([functools.partial(_is_file, key) for key in candidates])
        keys += itertools.compress(candidates, are_files)
    return [
        key
        for key in keys
        if key != directory.key and not key.endswith(_HADOOP_MARKER_SUFFIX)
    ]


async def _is_file(key: str, store: Any) -> bool:
    try:
        await store.head_async(key)
    except (
        FileNotFoundError,
        clients.import_obstore().exceptions.PermissionDeniedError,
    ) as error:
        # A forbidden file is reported when it is opened, if the pattern matches it.
        return not isinstance(error.with_traceback(None), FileNotFoundError)
    return True

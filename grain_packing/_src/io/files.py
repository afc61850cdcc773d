"""One interface to local and remote files: batched span reads, and mapped indices."""

import functools
import itertools
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NoReturn

import numpy as np
import xxhash

from grain_packing._src.core import errors, prefetch
from grain_packing._src.core.concurrency import (
    call_uninterrupted,
    locked_cached_property,
)
from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.lazy_buffer import submit_groups
from grain_packing._src.core.progress_bar import make_progress_bar
from grain_packing._src.core.ragged import Ragged
from grain_packing._src.core.spans import Spans
from grain_packing._src.io import local, memory_map, remote, urls

HEAD_BYTES = 4096
# Whole files are read in parts of this size. Smaller parts are grouped up to it.
PART_BYTES = 2**22
_MAX_PARTS_PER_GROUP = 32
_PREFETCH_DEPTH = 15
_BYTE_SPEC = FeatureSpec(np.dtype(np.uint8))
_MAX_THREAD_COUNT = 128
# Query parameters that authorize a request, and change each time a URL is signed.
_SIGNATURE_PARAMETER = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|signature|expires|sig|se|st)=", re.IGNORECASE
)
# Storage options that select the server, where one bucket name can hold other files.
_SERVER_OPTION = re.compile("endpoint|base_url|account_name", re.IGNORECASE)

File = local.LocalFile | remote.RemoteFile
StorageOptions = Mapping[str, Any]
# A file, its first bytes, which can save a read, and an offset and a size in it.
HeadRange = tuple[File, bytes, int, int]


def check_storage_options(options: Any) -> StorageOptions:
    if options is not None and not isinstance(options, Mapping):
        type_name = type(options).__name__
        raise ValueError(f"storage_options must be a dict, but has type {type_name}.")
    return dict(options or {})


def open_files(
    paths: Sequence[str], options: StorageOptions
) -> tuple[list[File], list[bytes]]:
    """Pins each file's size and version. Returns the files and their first bytes."""
    remote_urls = [urls.Url.parse(path, options) for path in paths if urls.is_url(path)]
    remotes = iter(remote.open_files(remote_urls, HEAD_BYTES))
    opened = [
        next(remotes) if urls.is_url(path) else local.LocalFile.open(path, HEAD_BYTES)
        for path in paths
    ]
    return [file for file, _ in opened], [head for _, head in opened]


def open_optional_files(
    paths: Sequence[str], options: StorageOptions
) -> list[tuple[File, bytes] | None]:
    """Returns each file and its first bytes, or None if it does not exist."""

    def open_file(path: str) -> tuple[File, bytes] | None:
        if not urls.is_url(path) and not os.path.isfile(path):
            return None
        try:
            (file,), (head,) = open_files([path], options)
        except (errors.MissingFileError, errors.ForbiddenFileError):
            # Without the permission to list, S3 reports a missing key as forbidden.
            return None
        except errors.StorageError:
            # Servers reject the signature of another file's URL with any status.
            if urls.is_http(path) and urls.split_query(path)[1]:
                return None
            raise
        return file, head

    return map_paths(open_file, paths)


def map_paths[T](function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Calls `function` on each path, concurrently if it has to wait for requests."""
    if len(paths) < 2 or not any(map(urls.is_url, paths)):
        return list(map(function, paths))

    def map_on_threads() -> list[T]:
        with futures.ThreadPoolExecutor(_MAX_THREAD_COUNT) as executor:
            return list(executor.map(function, paths))

    return call_uninterrupted(map_on_threads)


def read_range_lists(range_lists: Sequence[Sequence[HeadRange]]) -> list[list[bytes]]:
    """Returns the bytes of each range. All requests are sent together."""
    requested = [
        (file, offset, size)
        for file, head, offset, size in itertools.chain(*range_lists)
        if file.is_remote and offset + size > len(head)
    ]
    replies = stream_ranges(requested)

    def read_range(file: File, head: bytes, offset: int, size: int) -> bytes:
        if offset + size <= len(head):
            return head[offset : offset + size]
        return (next(replies) if file.is_remote else file.read(offset, size)).tobytes()

    return [list(itertools.starmap(read_range, ranges)) for ranges in range_lists]


def submit_read(files: Sequence[Any], spans: Spans) -> Pending[Array]:
    """Submits the read of byte `spans` of `files`. The result concatenates them."""
    if np.count_nonzero(spans.size) < len(spans.size):
        spans = spans.take(spans.size > 0)
    if not len(spans.size):
        return prefetch.Completed(np.zeros(0, np.uint8))
    spans = spans.merge_adjacent()
    is_remote = [file.is_remote for file in files]
    if all(is_remote):
        return remote.submit_read(files, spans)
    if not any(is_remote):
        return local.submit_read(files, spans)
    is_local = ~np.array(is_remote)[spans.buffer]
    read = submit_groups(Ragged(files, *spans), is_local, _submit_column)
    return prefetch.map_result(lambda column: column.gather_values(_BYTE_SPEC), read)


def _submit_column(column: Ragged) -> Pending[Ragged]:
    read = submit_read(column.buffers, column.spans)
    return prefetch.map_result(lambda data: Ragged.from_sizes(data, column.size), read)


def stream_ranges(ranges: Sequence[tuple[File, int, int]]) -> Iterator[Array]:
    """Yields the bytes at each (file, offset, size), and prefetches later ones."""

    def submit_group(first: int) -> prefetch.Submission[list[Array]]:
        reads = []
        byte_count = 0
        for file, offset, size in ranges[first : first + _MAX_PARTS_PER_GROUP]:
            span = Spans(None, np.array([offset]), np.array([size]))
            reads.append(submit_read([file], span))
            byte_count += size
            if byte_count >= PART_BYTES:
                break
        stop = first + len(reads)
        pending = prefetch.Deferred(lambda: [read.result() for read in reads])
        return pending, stop if stop < len(ranges) else None

    prefetcher = prefetch.Prefetcher(submit_group, _PREFETCH_DEPTH)
    index = 0
    while index < len(ranges):
        group = prefetcher.get_result(index)
        index += len(group)
        yield from group


def describe_files(names: Sequence[str]) -> str:
    """Returns a short text that identifies the list `names`."""
    if len(names) == 1:
        return repr(names[0])
    digest = xxhash.xxh32_hexdigest(repr(names).encode())
    return f"[{names[0]!r} and {len(names) - 1:,} more, {digest}]"


def hash_file_versions(files: Sequence[File]) -> str:
    """Returns a digest that changes when any of `files` is modified or replaced."""
    versions = [(_get_location(file), file.file_version) for file in files]
    return xxhash.xxh3_128_hexdigest(repr(versions).encode())


def _get_location(file: File) -> str:
    """Returns a text to hash that, unlike `file.name`, has the query and the server."""
    if isinstance(file, local.LocalFile):
        return file.name
    query = urls.split_query(file.url.root)[1]
    parameters = filter(None, query[1:].split("&"))
    selectors = [text for text in parameters if not _SIGNATURE_PARAMETER.match(text)]
    options = {**(file.url.options.get("config") or {}), **file.url.options}
    selectors += sorted(
        f"{options[key]}" for key in filter(_SERVER_OPTION.search, options)
    )
    return " ".join([file.name, *selectors])


class MappedFiles:
    """Files that need random access, such as indices, as one memory-mapped array.

    Only `files` is pickled, and each process maps them on first use. A remote file is
    downloaded first, once per machine and file version.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFiles, (self.files,)

    @locked_cached_property
    def mapping(self) -> memory_map.FileMapping:
        _download_missing_files([file for file in self.files if file.is_remote])
        self.check_unchanged(np.arange(len(self.files)))
        paths = [_get_local_path(file) for file in self.files]
        return memory_map.map_files(paths, is_random=True)

    @locked_cached_property
    def _region(self) -> memory_map.MemoryRegion:
        return memory_map.MemoryRegion(self.mapping.data)

    def check_unchanged(self, file_indices: Any) -> None:
        """Raises if a local file at `file_indices`, an integer or `[n]`, changed."""
        if isinstance(file_indices, np.ndarray):
            unique_indices = np.bincount(file_indices).nonzero()[0].tolist()
        else:
            unique_indices = [file_indices]
        for index in unique_indices:
            file = self.files[index]
            if isinstance(file, local.LocalFile):
                file.check_unchanged()

    def load(self, offsets: Any, sizes: Any) -> None:
        """Faults in byte ranges of the mapping, so that NumPy can then read them.

        Args:
            offsets: The first byte of each range: an integer or `[n]`.
            sizes: The bytes in each range: an integer or `[n]`.
        """
        if not isinstance(offsets, np.ndarray):
            if not self.mapping.may_fail:
                return
            offsets = np.array([offsets])
        memory = memory_map.MemorySpans([self._region], Spans(None, offsets, sizes))
        if len(offsets) > 1:
            memory.prefetch()
        if self.mapping.may_fail and not memory.load():
            self._raise_read_error(offsets)

    def load_spans(self, memory: memory_map.MemorySpans) -> None:
        """Checks the files, and faults in the spans of `memory` within the mapping."""
        offsets = memory.get_offsets_in(self._region)
        self.check_unchanged(self._find_files(offsets))
        if self.mapping.may_fail and not memory.load():
            self._raise_read_error(offsets)

    def load_view(self, view: Array) -> Array:
        """Faults in a contiguous `view` of the mapping, and returns it."""
        start = view.ctypes.data - self.mapping.data.ctypes.data
        offsets = np.arange(0, view.nbytes, mmap.PAGESIZE)
        self.load(start + offsets, np.minimum(mmap.PAGESIZE, view.nbytes - offsets))
        return view

    def _find_files(self, offsets: Array) -> Array:
        return self.mapping.starts[1:].searchsorted(offsets, "right")

    def _raise_read_error(self, offsets: Array) -> NoReturn:
        file_indices = np.unique(self._find_files(offsets))
        self.check_unchanged(file_indices)
        raise errors.make_read_error([self.files[index].name for index in file_indices])


def _get_cache_directory() -> str:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache_home, "grain_packing")


def _get_local_path(file: File) -> str:
    """Returns the path of `file`, or of its cached copy if it is remote."""
    if not file.is_remote:
        return file.name
    key = f"{_get_location(file)} {file.file_version}"
    return os.path.join(_get_cache_directory(), xxhash.xxh3_128_hexdigest(key.encode()))


def _needs_download(file: File) -> bool:
    path = _get_local_path(file)
    return not os.path.exists(path) or os.path.getsize(path) != file.size


def _download_missing_files(files: list[File]) -> None:
    # Imported lazily, since Windows has no such module.
    import fcntl

    if not any(map(_needs_download, files)):
        return
    cache_directory = _get_cache_directory()
    # One of 256 locks, so that different corpora are downloaded concurrently.
    lock_name = f"lock-{hash_file_versions(files)[:2]}"
    try:
        os.makedirs(cache_directory, exist_ok=True)
        lock_file = open(os.path.join(cache_directory, lock_name), "a")  # noqa: SIM115
    except OSError as error:
        error.add_note(
            f"Remote indices are cached in {cache_directory!r}. Set XDG_CACHE_HOME to "
            "a writable directory."
        )
        raise
    with lock_file:
        # Of the processes that start together, one downloads and the rest wait.
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        _remove_stale_partials_once(cache_directory)
        _download_files(list(filter(_needs_download, files)))


# Listing the cache for each of thousands of corpora would take quadratic time.
_remove_stale_partials_once = functools.cache(local.remove_stale_partials)


def _download_files(files: list[File]) -> None:
    ranges = [
        (file, offset, min(PART_BYTES, file.size - offset))
        for file in files
        for offset in range(0, file.size, PART_BYTES)
    ]
    parts = stream_ranges(ranges)
    byte_count = sum(file.size for file in files)
    with make_progress_bar("Downloading indices", byte_count, "bytes", delay=1) as bar:
        for file in files:
            with local.write_atomically(_get_local_path(file)) as output:
                for _ in range(0, file.size, PART_BYTES):
                    bar.update(output.write(next(parts).data))

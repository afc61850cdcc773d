"""Span reads and atomic writes of local or mounted files. No file is kept open.

All spans are announced to the kernel first, so it has hundreds of reads queued while
we wait for one. Only the kernel reads tokens from our mappings, so a truncated file
causes an exception instead of SIGBUS.
"""

import contextlib
import dataclasses
import glob
import itertools
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, ClassVar, Self

import numpy as np
import xxhash
from absl import logging

from grain_packing._src.core import errors
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.core.prefetch import Deferred
from grain_packing._src.core.spans import Spans
from grain_packing._src.io import memory_map

# Above this mean span size, copying from a mapping is no faster than `pread`.
_MAX_MAPPED_SPAN_BYTES = 2**16
# Probing a cold file waits behind all prefetched reads. Its result is reused for this
# many times as long as it took.
_COLD_TIME_FACTOR = 64
_MAX_SYSCALL_BYTES = 2**30
_PARTIAL_SUFFIX = ".partial"
# A running writer modifies its partial file far more often.
_STALE_TIMEOUT_SECONDS = 6 * 3600

# The offset in a file, the size, and the offset in the output, all in bytes.
type _Transfer = tuple[int, int, int]


@dataclasses.dataclass(eq=False)
class LocalFile:
    """A file as it was when first opened. Each read checks that it is unchanged.

    Attributes:
        name: The absolute path.
        size: The size in bytes.
        modified_ns: The modification time in nanoseconds.
        file_version: Changes whenever the contents may have, for cache keys. Reads do
            not check it, since a `chmod` would then stop a run.
        head_size: The number of leading bytes that `head_hash` covers.
        head_hash: The hash of those bytes.
    """

    name: str
    size: int
    modified_ns: int
    file_version: str
    head_size: int
    head_hash: int
    is_remote: ClassVar[bool] = False
    # Until this `time.monotonic()`, the file counts as missing from the page cache. It
    # is no field, since only this machine knows that clock.
    cold_until = 0.0

    @classmethod
    def open(cls, path: str, head_bytes: int) -> tuple[Self, bytes]:
        """Returns the file and its first `head_bytes` bytes."""
        with open(path, "rb", buffering=0) as stream:
            stat = os.fstat(stream.fileno())
            file_version = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            # Without this advice, the kernel would read far more than `head_bytes`.
            _prefetch_ranges(stream.fileno(), [0], [head_bytes])
            head = stream.read(head_bytes)
        head_fields = (len(head), xxhash.xxh3_64_intdigest(head))
        file = cls(path, stat.st_size, stat.st_mtime_ns, file_version, *head_fields)
        return file, head

    def __reduce__(self) -> tuple[Any, ...]:
        fields = dataclasses.fields(self)
        return LocalFile, tuple(getattr(self, field.name) for field in fields)

    def check_unchanged(self, descriptor: int | None = None) -> None:
        try:
            stat = os.stat(self.name if descriptor is None else descriptor)
        except OSError as error:
            raise self._convert_error(error) from error
        if stat.st_size != self.size or stat.st_mtime_ns != self.modified_ns:
            self._accept_metadata_change(stat)

    def _accept_metadata_change(self, stat: os.stat_result) -> None:
        """Adopts the mtime in `stat`, or raises if the contents may have changed."""
        # A mounted bucket may report a metadata update as the mtime. Elsewhere a new
        # mtime indicates a write, which may be beyond the head.
        if stat.st_size != self.size or not _is_fuse_device(stat.st_dev):
            raise errors.make_changed_file_error(self.name)
        with self.open_descriptor() as descriptor:
            head = os.pread(descriptor, self.head_size, 0)
        if xxhash.xxh3_64_intdigest(head) != self.head_hash:
            raise errors.make_changed_file_error(self.name)
        self.modified_ns = stat.st_mtime_ns
        message = "%r has a new mtime, but the same size and head. Reading continues."
        logging.log_every_n_seconds(logging.WARNING, message, 60, self.name)

    def read(self, offset: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        self.read_into(data.data, [(offset, size, 0)])
        return data

    def read_into(self, output: memoryview, transfers: Iterable[_Transfer]) -> None:
        with self.open_descriptor() as descriptor:
            for file_offset, size, start in transfers:
                while size:
                    view = output[start : start + min(size, _MAX_SYSCALL_BYTES)]
                    byte_count = os.preadv(descriptor, [view], file_offset)
                    if not byte_count:
                        raise errors.make_changed_file_error(self.name)
                    file_offset += byte_count
                    start += byte_count
                    size -= byte_count
            self.check_unchanged(descriptor)

    @contextlib.contextmanager
    def open_descriptor(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.name, os.O_RDONLY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except errors.StorageError:
            raise
        except OSError as error:
            raise self._convert_error(error) from error

    def map_file(self) -> Array:
        with self.open_descriptor() as descriptor:
            self.check_unchanged(descriptor)
            return memory_map.map_files([descriptor]).get_file(0)

    @locked_cached_property
    def region(self) -> memory_map.MemoryRegion | None:
        """The file's mapping, or None if it is read only with `pread`."""
        if not memory_map.is_worth_mapping(self.size):
            return None
        with self.open_descriptor() as descriptor:
            self.check_unchanged(descriptor)
            try:
                mapping = memory_map.map_files([descriptor], is_random=True)
            except OSError:
                return None
        return memory_map.MemoryRegion(mapping.data)

    def _convert_error(self, error: OSError) -> errors.StorageError:
        error_type = errors.StorageError
        if isinstance(error, FileNotFoundError):
            error_type = errors.MissingFileError
        elif isinstance(error, PermissionError):
            error_type = errors.ForbiddenFileError
        return error_type(f"The file {self.name!r} cannot be read: {error.strerror}.")


def submit_read(files: Sequence[LocalFile], spans: Spans) -> Pending[Array]:
    """Submits the read of non-empty byte `spans`. The result concatenates them."""
    output_offsets = compute_offsets(spans.size)
    # For short spans in the page cache, `pread` runs at 0.43 of the speed.
    is_short = output_offsets.item(-1) <= _MAX_MAPPED_SPAN_BYTES * len(spans.size)
    if is_short and (memory := _locate_cached_spans(files, spans)):
        return Deferred(_collect_mapped_spans, files, memory.submit_copy())

    # Sorted by file and offset, so that each file is opened once.
    file_indices = np.zeros_like(spans.start) if spans.buffer is None else spans.buffer
    order = np.lexsort((spans.start, file_indices))
    offsets = spans.start[order].tolist()
    sizes = spans.size[order].tolist()
    destinations = output_offsets[order].tolist()
    span_counts = np.bincount(file_indices, minlength=len(files))
    span_ranges = itertools.pairwise(compute_offsets(span_counts).tolist())
    file_slices = [
        (file, slice(start, stop))
        for file, (start, stop) in zip(files, span_ranges)
        if start < stop
    ]
    for file, part in file_slices:
        with file.open_descriptor() as descriptor:
            _prefetch_ranges(descriptor, offsets[part], sizes[part])

    def read_bytes() -> Array:
        data = np.empty(output_offsets.item(-1), np.uint8)
        for file, part in file_slices:
            transfers = zip(offsets[part], sizes[part], destinations[part])
            file.read_into(data.data, transfers)
        return data

    return Deferred(read_bytes)


def _locate_cached_spans(
    files: Sequence[LocalFile], spans: Spans
) -> memory_map.MemorySpans | None:
    """Returns `spans` in the files' mappings, unless they seem not to be cached."""
    start_time = time.monotonic()
    if any(start_time < file.cold_until for file in files):
        return None
    regions = [file.region for file in files if file.region is not None]
    if len(regions) < len(files):
        return None
    memory = memory_map.MemorySpans(regions, spans)
    probe_time = time.monotonic()
    if not memory.is_cold():
        return memory
    now = time.monotonic()
    for file in files:
        file.cold_until = now + _COLD_TIME_FACTOR * (now - probe_time)
    return None


def _collect_mapped_spans(
    files: Sequence[LocalFile], copy: Pending[Array | None]
) -> Array:
    data = copy.result()
    for file in files:
        file.check_unchanged()
    if data is None:
        raise errors.make_read_error([file.name for file in files])
    return data


def _is_fuse_device(device: int) -> bool:
    # Only Linux has this file. A line's third field is the device, and the file system
    # type follows " - ".
    device_field = f"{os.major(device)}:{os.minor(device)}".encode()
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return any(
            line.split()[2] == device_field and b" - fuse" in line for line in mounts
        )
    return False


def _prefetch_ranges(descriptor: int, offsets: list[int], sizes: list[int]) -> None:
    # macOS lacks this call, and reads the spans sequentially.
    if hasattr(os, "posix_fadvise"):
        for offset, size in zip(offsets, sizes):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)


@contextlib.contextmanager
def write_atomically(path: str) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` on success. Concurrent writers are safe."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial_path = f"{path}.{uuid.uuid4().hex}{_PARTIAL_SUFFIX}"
    try:
        with open(partial_path, "x+b") as file:
            yield file
        os.replace(partial_path, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial_path)


def remove_stale_partials(directory: str) -> None:
    """Removes the old partial files of processes killed in `write_atomically`."""
    # The pattern is strict, since other programs may share the directory.
    for name in glob.iglob(f"*.{'[0-9a-f]' * 32}{_PARTIAL_SUFFIX}", root_dir=directory):
        path = os.path.join(directory, name)
        # Another process may remove it first, and the directory may be read-only.
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path) > _STALE_TIMEOUT_SECONDS:
                os.remove(path)

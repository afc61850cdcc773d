"""Maps files into memory, and reads mapped pages through the kernel.

A page that cannot be read, because its file was truncated or its mount failed, raises
SIGBUS in Python but only fails a system call. No address leaves this module, and each
is stored with the array that keeps it valid. POSIX is needed only on first use.
"""

import ctypes
import functools
import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from grain_packing._src.core.concurrency import Mutex
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.plan import compute_offsets, expand_ranges
from grain_packing._src.core.prefetch import Background, Deferred, map_result
from grain_packing._src.core.spans import Spans

# Linux allows a process 65,530 mappings, and JAX needs some of them.
MAX_MAPPINGS = 2**15
# Python does not export this flag. Linux, macOS and the BSDs agree on its value.
_MAP_FIXED = 0x10
_COPY_ALIGNMENT = 64
_IOV_MAX = 1024
# A smaller copy does not recover the cost of starting a thread.
_MIN_THREADED_COPY_BYTES = 2**20
_SAMPLE_SIZE = 8
_SHORT_SPAN_BYTES = 64
# After this many checks with no major fault, small reads are assumed to be cached.
_WARM_CHECK_COUNT = 32
_SMALL_READ_SPANS = 512
# One `madvise` reads no more than the disk's read-ahead, which is at least this.
_PAGES_PER_ADVICE = 32

_IoVector = ctypes.c_size_t * 2


class MemoryRegion:
    """An array and the address of its first byte, which is slow to look up."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.address: int = array.ctypes.data


class FileMapping(NamedTuple):
    """File i is `data[starts[i]:][:sizes[i]]`, read-only. A page of zeros follows.

    Attributes:
        may_fail: Whether a file is on no block device, as on FUSE or NFS, where read
            errors are routine. Guarding local disks too slows lookups by 20 to 50%.
    """

    data: Array
    starts: Array
    sizes: Array
    may_fail: bool

    def get_file(self, file_index: int) -> Array:
        return self.data[self.starts[file_index] :][: self.sizes[file_index]]


class MemorySpans:
    """Byte ranges of memory regions. It keeps the regions alive.

    Except for copies, `spans.size` may be one integer for all spans.
    """

    def __init__(self, regions: Sequence[MemoryRegion], spans: Spans) -> None:
        self._regions = regions
        self._sizes = spans.size
        if spans.buffer is None:
            self._addresses = spans.start + regions[0].address
        else:
            origins = np.array([region.address for region in regions])
            self._addresses = spans.start + origins[spans.buffer]

    def get_offsets_in(self, region: MemoryRegion) -> Array:
        """Returns the byte offsets of the spans that start inside `region`."""
        offsets = self._addresses - region.address
        return offsets[(offsets >= 0) & (offsets < region.array.nbytes)]

    def copy(self, output: Array | None = None) -> Array | None:
        """Returns the bytes end to end, or None if a page cannot be read.

        This takes a sixth of the time of one `pread` for each span.
        """
        return _copy_with_kernel(self._addresses, self._sizes, output)

    def submit_copy(self) -> Pending[Array | None]:
        """Starts a large `copy` on a thread, where the kernel runs without the GIL.

        Without the thread, a stream of cached files runs at 0.81 of the speed.
        """
        byte_count = self._sizes.sum()
        if byte_count < _MIN_THREADED_COPY_BYTES:
            return Deferred(self.copy)
        # Allocated here, since malloc would give the thread another arena to fault in.
        copy = Background(self.copy, np.empty(byte_count, np.uint8))
        # It may have failed long before, in an outage that is over by now.
        return map_result(lambda data: self.copy() if data is None else data, copy)

    def is_cold(self) -> bool:
        """Returns whether a sample of the spans is missing from the page cache.

        `mincore` cannot tell: it reports every page of another user's file as cached.
        """
        _FAULT_COUNTER.check_for_new_faults()
        # A wrong guess costs one small read its prefetch, and the next check shows it.
        # It would not show the faults of a copy on another thread.
        is_warm = _FAULT_COUNTER.warm_check_count > _WARM_CHECK_COUNT
        is_small = len(self._addresses) <= _SMALL_READ_SPANS
        if is_warm and is_small and np.sum(self._sizes) < _MIN_THREADED_COPY_BYTES:
            return False
        # The first and last page of a span may have been read with its neighbors.
        centers = self._addresses + self._sizes // 2
        sample = centers[:: len(centers) // _SAMPLE_SIZE + 1].tolist()
        # Each fault on a cold disk is a separate wait, so the first is tried alone.
        for addresses in [sample] if is_warm else [sample[:1], sample[1:]]:
            if (
                not _touch_with_kernel(addresses)
                or _FAULT_COUNTER.check_for_new_faults()
            ):
                return True
        return False

    def prefetch(self) -> None:
        """Makes the kernel read cold spans concurrently, not fault by fault."""
        if not (can_copy_with_kernel() and self.is_cold()):
            return
        order = self._addresses.argsort()
        first_pages = self._addresses[order] // mmap.PAGESIZE
        stop_pages = -(-(self._addresses + self._sizes)[order] // mmap.PAGESIZE)
        stop_pages = np.maximum.accumulate(stop_pages)
        first_pages[1:] = np.maximum(first_pages[1:], stop_pages[:-1])
        pages = Spans(None, first_pages, stop_pages - first_pages)
        pages = pages.take(pages.size > 0).merge_adjacent()
        madvise = _load_libc().madvise
        for first, count in zip(pages.start.tolist(), pages.size.tolist()):
            for page in range(first, first + count, _PAGES_PER_ADVICE):
                size = min(_PAGES_PER_ADVICE, first + count - page) * mmap.PAGESIZE
                madvise(page * mmap.PAGESIZE, size, mmap.MADV_WILLNEED)

    def load(self) -> bool:
        """Faults in every page, and returns False if one cannot be read."""
        if not can_copy_with_kernel():
            return True
        # Copying short spans is quicker than listing their pages.
        sizes = np.broadcast_to(self._sizes, self._addresses.shape)
        if sizes.max(initial=0) <= _SHORT_SPAN_BYTES:
            return _copy_with_kernel(self._addresses, sizes) is not None
        first_pages = self._addresses // mmap.PAGESIZE
        stop_pages = -(-(self._addresses + self._sizes) // mmap.PAGESIZE)
        pages, _ = expand_ranges(first_pages, stop_pages - first_pages)
        return _copy_with_kernel(pages * mmap.PAGESIZE, np.ones_like(pages)) is not None


class _MappingBudget:
    """The mappings and bytes that this process has mapped."""

    def __init__(self) -> None:
        self.mapping_count = 0
        self.byte_count = 0
        self._mutex = Mutex()

    def reserve_mappings(self, file_count: int) -> int:
        """Returns how many of the files may have a mapping of their own."""
        return self._mutex.run(self._reserve_mappings, file_count)

    def add(self, mapping_count: int, byte_count: int) -> None:
        self._mutex.run(self._add, mapping_count, byte_count)

    def _reserve_mappings(self, file_count: int) -> int:
        count = min(file_count, max(1, MAX_MAPPINGS - self.mapping_count))
        self._add(count, 0)
        return count

    def _add(self, mapping_count: int, byte_count: int) -> None:
        self.mapping_count += mapping_count
        self.byte_count += byte_count


class _FaultCounter(threading.local):
    """This thread's major faults, and for how many checks they have not risen."""

    fault_count = 0
    warm_check_count = 0

    def check_for_new_faults(self) -> bool:
        import resource

        previous_count = self.fault_count
        self.fault_count = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        has_new_faults = self.fault_count > previous_count
        self.warm_check_count = 0 if has_new_faults else self.warm_check_count + 1
        return has_new_faults


_BUDGET = _MappingBudget()
_FAULT_COUNTER = _FaultCounter()


def map_files(files: Sequence[str | int], *, is_random: bool = False) -> FileMapping:
    """Maps paths or descriptors side by side, and keeps none of them open.

    One array lets a single NumPy call index thousands of shards. The mapping lasts as
    long as any view of it. Files past `MAX_MAPPINGS` are copied into one temporary
    file. With `is_random`, a page fault reads no more than its own page.
    """
    stats = list(map(os.stat, files))
    sizes = np.array([stat.st_size for stat in stats], np.int64)
    count = _BUDGET.reserve_mappings(len(files))
    alignments = np.where(np.arange(len(files)) < count, mmap.PAGESIZE, _COPY_ALIGNMENT)
    starts = compute_offsets(sizes + -sizes % alignments)
    total_size = starts.item(-1)
    region = mmap.mmap(
        -1, total_size + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ
    )
    _BUDGET.add(1, total_size)
    weakref.finalize(region, _BUDGET.add, -count - 1, -total_size)
    data = np.frombuffer(region, np.uint8)
    address = data.ctypes.data
    for file, start, size in zip(files[:count], starts.tolist(), sizes.tolist()):
        with open(file, "rb", buffering=0, closefd=isinstance(file, str)) as opened:
            _map_at(address + start, size, opened)
    if count < len(files):
        first_copied = starts.item(count)
        with tempfile.TemporaryFile() as combined:
            for file, start in zip(files[count:], starts[count:] - first_copied):
                combined.seek(start)
                with open(file, "rb", closefd=isinstance(file, str)) as opened:
                    shutil.copyfileobj(opened, combined)
            combined.flush()
            _map_at(address + first_copied, total_size - first_copied, combined)
    if is_random:
        region.madvise(mmap.MADV_RANDOM)
    may_fail = any(os.major(stat.st_dev) == 0 for stat in stats)
    return FileMapping(data, starts[:-1], sizes, may_fail)


def is_worth_mapping(file_size: int) -> bool:
    """Returns whether a token file should be mapped for `MemorySpans.copy`.

    Files that memory cannot hold are not cached, and their page tables would grow.
    """
    if not can_copy_with_kernel() or _BUDGET.mapping_count >= MAX_MAPPINGS // 2:
        return False
    memory_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _BUDGET.byte_count + file_size <= memory_size


@functools.cache
def can_copy_with_kernel() -> bool:
    """Only Linux has `process_vm_writev`, and some sandboxes forbid it."""
    if sys.platform != "linux":
        return False
    byte = ctypes.c_char()
    return _touch_with_kernel([ctypes.addressof(byte)])


def _touch_with_kernel(addresses: list[int]) -> bool:
    """Reads a byte at each of a few addresses, without the fixed cost of arrays."""
    count = len(addresses)
    sources = (ctypes.c_size_t * (2 * count))()
    sources[::2] = [*addresses]
    sources[1::2] = [1] * count
    data = ctypes.create_string_buffer(count)
    target = _IoVector(ctypes.addressof(data), count)
    writev = _load_libc().process_vm_writev
    return writev(os.getpid(), sources, count, target, 1, 0) == count


def _copy_with_kernel(
    addresses: Array, sizes: Array, output: Array | None = None
) -> Array | None:
    """Returns `sizes[i]` bytes from each of `addresses`, or None on a failed page."""
    offsets = compute_offsets(sizes)
    data = np.empty(offsets.item(-1), np.uint8) if output is None else output
    sources = np.empty((len(sizes), 2), np.int64)
    sources[:, 0] = addresses
    sources[:, 1] = sizes
    sources_address, data_address = sources.ctypes.data, data.ctypes.data
    writev = _load_libc().process_vm_writev
    for first in range(0, len(sizes), _IOV_MAX):
        count = min(_IOV_MAX, len(sizes) - first)
        size = offsets.item(first + count) - offsets.item(first)
        target = _IoVector(data_address + offsets.item(first), size)
        source = sources_address + first * sources.strides[0]
        if writev(os.getpid(), source, count, target, 1, 0) != size:
            return None
    return data


def _map_at(address: int, size: int, file: IO[bytes]) -> None:
    if not size:
        return
    # A FUSE mount with `direct_io` rejects MAP_SHARED, which reading does not need.
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    mapped = _load_libc().mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0)
    if mapped != address:
        code = ctypes.get_errno()
        raise OSError(
            code,
            f"Cannot memory-map the file ({os.strerror(code)}). Copy it to a file "
            "system that supports mmap",
            file.name,
        )


@functools.cache
def _load_libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    region = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    libc.madvise.argtypes = region
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_void_p
    if sys.platform == "linux":
        vectors = (ctypes.c_void_p, ctypes.c_ulong)
        writev = libc.process_vm_writev
        writev.argtypes = (ctypes.c_int, *vectors, *vectors, ctypes.c_ulong)
        writev.restype = ctypes.c_ssize_t
    return libc

"""Parent checkpoints and element hashes for replaying and verifying recent elements.

    element index        64 ....... 128 ....... 192 .... 230
    parent checkpoints   state      state       state
    element hashes       one uint64 per element and packed feature

A hash covers all values of the feature and does not depend on its dtype. Checkpoints
hold digests of these hashes, so the hash functions must never change.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import xxhash

from grain_packing._src.core.feature_spec import Array, FeatureSpec, is_real
from grain_packing._src.core.lazy_buffer import LazyBuffer, read_column
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.core.ragged import Block, Ragged

# The parent is checkpointed at every element index that is a multiple of this.
PARENT_CHECKPOINT_INTERVAL = 64
# The minimum number of elements replayed and verified before the first unfinished one.
# A single element could match by chance, as in an interleave that has lost a file.
MIN_VERIFIED_ELEMENTS = 32

# Entries converted per step, so that a long value is never copied whole.
_HASH_CHUNK_SIZE = 2**20
# Only the two ends of a longer value, which may be a whole file, are hashed.
_MAX_HASHED_LENGTH = 2**22
_INT32 = np.dtype("<i4")
_UINT32 = np.dtype("<u4")
_INTEGER_DTYPES = (_INT32, _UINT32, np.dtype("<i8"))
_INT32_LIMITS = np.iinfo(_INT32)
_FLOAT64 = np.dtype("<f8")
# Format 2 hashed a value's length and a weighted sum of its entries at these quartiles.
_QUARTILES = np.arange(5)
_QUARTILE_WEIGHTS = np.random.PCG64(0).random_raw(len(_QUARTILES)) | np.uint64(1)

# The name of a packed feature, and the function that hashes its column.
type FeatureHasher = tuple[str, Callable[[Ragged], Array]]


class ElementHashes:
    """The hashes of the elements with indices in `[first, stop)`, computed lazily."""

    def __init__(
        self,
        blocks: Sequence[Block],
        first: int,
        stop: int,
        hashers: Sequence[FeatureHasher],
    ) -> None:
        self.first = first
        self.stop = stop
        self.hashers = hashers
        self._blocks = blocks
        self._hashes = np.zeros((len(hashers), stop - first), np.uint64)
        # One flag per element. Searching bytes is far cheaper than an array reduction.
        self._is_computed = bytearray(stop - first)

    def get_range(self, first: int, stop: int) -> Array:
        """Returns uint64 `[hashers, stop - first]`. An invalid element hashes to 0."""
        start_offset, stop_offset = first - self.first, stop - self.first
        missing_offset = self._is_computed.find(0, start_offset, stop_offset)
        if missing_offset >= 0:
            has_overlap = missing_offset - start_offset > MIN_VERIFIED_ELEMENTS
            if has_overlap or stop_offset - missing_offset < MIN_VERIFIED_ELEMENTS:
                # Such requests imply frequent checkpoints, so compute ahead.
                stop = min(stop + 4 * PARENT_CHECKPOINT_INTERVAL, self.stop)
            self._compute_range(self.first + missing_offset, stop)
        return self._hashes[:, start_offset:stop_offset]

    def _compute_range(self, first: int, stop: int) -> None:
        for block in self._blocks:
            part = slice(*block.element_indices.searchsorted((first, stop)).tolist())
            if part.start == part.stop:
                continue
            offsets = block.element_indices[part] - self.first
            for row, (name, hash_column) in enumerate(self.hashers):
                self._hashes[row][offsets] = hash_column(block.columns[name].take(part))
        self._is_computed[first - self.first : stop - self.first] = b"\1" * (
            stop - first
        )


class ReplayLog(NamedTuple):
    """An immutable record of the elements from a parent checkpoint to the next read.

    Attributes:
        first: The index of the first element, which has a parent checkpoint.
        older_hashes: `[hashers, elements]`, from `first` to `newest_hashes.first`.
            The tokens of these elements have been released.
        newest_hashes: The hashes of the latest read.
        parent_checkpoints: By element index, the parent's state before that element.
            Pickling is the fastest deep copy, in both directions.
        skip_checkpoints: The same for each element that follows a skipped read error.
            If that read succeeded in a replay, it would shift all later elements.
    """

    first: int
    older_hashes: Array
    newest_hashes: ElementHashes
    parent_checkpoints: Mapping[int, bytes]
    skip_checkpoints: Mapping[int, bytes]

    @classmethod
    def from_checkpoint(
        cls,
        first: int,
        checkpoint: bytes,
        skip_checkpoints: Mapping[int, bytes],
        hashers: Sequence[FeatureHasher],
    ) -> Self:
        empty = ElementHashes([], first, first, hashers)
        older_hashes = empty.get_range(first, first)
        return cls(first, older_hashes, empty, {first: checkpoint}, skip_checkpoints)

    @property
    def stop(self) -> int:
        return self.newest_hashes.stop

    def find_replay_start(self, element_index: int) -> int:
        """Returns the first index to replay in order to resume at `element_index`."""
        latest_start = element_index - MIN_VERIFIED_ELEMENTS
        return max(self.first, latest_start - latest_start % PARENT_CHECKPOINT_INTERVAL)

    def get_hashes(self, first: int, stop: int) -> Array:
        boundary = self.newest_hashes.first
        if first >= boundary:
            return self.newest_hashes.get_range(first, stop)
        older = self.older_hashes[:, first - self.first : stop - self.first]
        newer = self.newest_hashes.get_range(boundary, max(boundary, stop))
        return np.concatenate([older, newer], axis=1)

    def compute_digests(self, first: int, stop: int) -> list[str]:
        """Returns one digest per hasher of the elements in `[first, stop)`."""
        hashes = self.get_hashes(first, stop)
        return [xxhash.xxh3_64_hexdigest(row.data) for row in hashes]

    def append_hashes(
        self, hashes: ElementHashes, checkpoints: Mapping[int, bytes]
    ) -> Self:
        older_hashes = self.get_hashes(self.first, self.stop)
        extended = self._replace(older_hashes=older_hashes, newest_hashes=hashes)
        return extended.add_checkpoints(checkpoints)

    def add_checkpoints(self, checkpoints: Mapping[int, bytes]) -> Self:
        merged = {**checkpoints, **self.parent_checkpoints}
        return self._replace(parent_checkpoints=merged)

    def drop_before(self, first: int) -> "ReplayLog":
        checkpoints = {i: c for i, c in self.parent_checkpoints.items() if i >= first}
        skips = {i: c for i, c in self.skip_checkpoints.items() if i >= first}
        older_hashes = self.older_hashes[:, first - self.first :]
        return ReplayLog(first, older_hashes, self.newest_hashes, checkpoints, skips)


def hash_elements(column: Ragged) -> Array:
    """Hashes each element as int32 if that is lossless, and otherwise as float64."""
    if (hashes := _hash_without_gather(column)) is not None:
        return hashes
    lengths = column.lengths
    shape = _get_entry_shape(column)
    if shape is None:
        return lengths.astype(np.uint64)
    if lengths.sum() > _HASH_CHUNK_SIZE:
        return _hash_in_halves(column)
    if any(isinstance(buffer, LazyBuffer) for buffer in column.list_buffers()):
        column = read_column(column)
    column = column.prune_buffers()
    offsets = compute_offsets(lengths)
    starts, stops = offsets[:-1], offsets[1:]
    for dtype in _INTEGER_DTYPES:
        spec = FeatureSpec(dtype, shape)
        if all(map(spec.can_hold_type, column.list_buffers())):
            int_values = _narrow_to_int32(column.gather_values(spec))
            if int_values is not None:
                return _hash_slices(int_values, starts, stops)
            break
    float_values = column.gather_values(FeatureSpec(_FLOAT64, shape))
    with np.errstate(invalid="ignore"):
        int_values = float_values.astype(_INT32)
    hashes = _hash_slices(int_values, starts, stops)
    lossy_offsets = np.nonzero(int_values != float_values)[0]
    if len(lossy_offsets):
        lossy_indices = np.unique(lengths.cumsum().searchsorted(lossy_offsets, "right"))
        float_hashes = _hash_slices(float_values, starts, stops)
        hashes[lossy_indices] = float_hashes[lossy_indices]
    return hashes


def hash_elements_format_2(column: Ragged) -> Array:
    """Returns the element hashes that verify a state of format 2."""
    lengths = column.lengths
    hashes = lengths.astype(np.uint64)
    shape = _get_entry_shape(column)
    if shape is None:
        return hashes
    offsets = (np.maximum(lengths - 1, 0)[:, None] * _QUARTILES) >> 2
    offsets = offsets.ravel()
    repeated = column.take(np.arange(len(lengths)).repeat(len(_QUARTILES)))
    samples = read_column(repeated[offsets : offsets + 1]).gather_entries(
        np.zeros((len(offsets), 1), int), FeatureSpec(_FLOAT64, shape)
    )
    bits = samples.reshape(len(lengths), len(_QUARTILES), -1)[:, :, -1].view(np.uint64)
    np.add(hashes, bits @ _QUARTILE_WEIGHTS, out=hashes, where=lengths > 0)
    return hashes


def _get_entry_shape(column: Ragged) -> tuple[int, ...] | None:
    """Returns the trailing shape, or None if there are no real numbers to hash."""
    buffers = [buffer for buffer in column.list_buffers() if math.prod(buffer.shape)]
    if not buffers or not all(is_real(buffer.dtype) for buffer in buffers):
        return None
    return buffers[0].shape[1:]


def _hash_in_halves(column: Ragged) -> Array:
    """Bisects the elements of `column`, or the entries of its only element."""
    count = len(column.size)
    if count > 1:
        halves = (column.take(slice(count // 2)), column.take(slice(count // 2, None)))
        return np.concatenate(list(map(hash_elements, halves)))
    length = column.lengths.item()
    parts = (column[: length // 2], column[length // 2 :])
    if length > _MAX_HASHED_LENGTH:
        parts = (column[:_HASH_CHUNK_SIZE], column[-_HASH_CHUNK_SIZE:])
    hashes = np.concatenate([np.array([length], np.uint64), *map(hash_elements, parts)])
    return np.array([xxhash.xxh3_64_intdigest(hashes.data)], np.uint64)


def _hash_without_gather(column: Ragged) -> Array | None:
    """Hashes token IDs that are int32 or nearly contiguous. Other values give None."""
    buffer = column.buffers[0]
    if column.buffer is not None or column.last is not None or not len(column.size):
        return None
    if (
        type(buffer) is not np.ndarray
        or buffer.ndim > 1
        or buffer.dtype.kind not in "iu"
    ):
        return None
    starts, stops = column.start, column.start + column.size
    entry_count = np.add.reduce(column.size)
    is_hashable = buffer.dtype == _INT32 and buffer.flags.c_contiguous
    if is_hashable and entry_count <= _HASH_CHUNK_SIZE:
        return _hash_slices(buffer, starts, stops)
    # For the few elements of one state, `argmin` takes a third of the time of `min`.
    first, stop = starts.item(starts.argmin()), stops.item(stops.argmax())
    if stop - first > min(2 * entry_count, _HASH_CHUNK_SIZE):
        return None
    values = _narrow_to_int32(buffer[first:stop])
    if values is None:
        return None
    return _hash_slices(values, starts - first, stops - first)


def _narrow_to_int32(values: Array) -> Array | None:
    """Returns integer `values` as C-contiguous int32, or None if one is too large."""
    dtype = values.dtype
    if dtype.itemsize > _INT32.itemsize or (dtype.itemsize, dtype.kind) == (4, "u"):
        if values.max(initial=0) > _INT32_LIMITS.max:
            return None
        if dtype.kind == "i" and values.min(initial=0) < _INT32_LIMITS.min:
            return None
    if dtype == _UINT32:
        values = values.view(_INT32)
    return np.ascontiguousarray(values, _INT32)


def _hash_slices(values: Array, starts: Array, stops: Array) -> Array:
    """Hashes the bytes of each `values[start:stop]`. An empty slice hashes to 0."""
    data, hash_bytes = values.data, xxhash.xxh3_64_intdigest
    hashes = [
        hash_bytes(data[start:stop]) if start < stop else 0
        for start, stop in zip(starts.tolist(), stops.tolist())
    ]
    return np.fromiter(hashes, np.uint64, len(hashes))

"""Validates, measures and caches the element lengths that an index is planned from.

Users save fingerprints, so the digest of the lengths must never change.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, overload

import grain
import numpy as np
import numpy.typing as npt
import xxhash

from grain_packing._src.core import arguments, errors, feature_spec
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.progress_bar import make_progress_bar
from grain_packing._src.core.schema import Schema
from grain_packing._src.grain_adapter.parser import IndexedPipeline, is_fast_path_usable
from grain_packing._src.random_access.epoch import copy_lengths, map_distinct
from grain_packing._src.random_access.index_cache import load_or_build

Lengths = npt.ArrayLike | Mapping[str, npt.ArrayLike]
_MAX_READ_CHUNK_SIZE = 1024
_MIN_CHUNKS_PER_THREAD = 8
_LOOKUP_CHUNK_SIZE = 2**14
_HASH_CHUNK_SIZE = 2**16


def get_feature_length(element: Any, name: str, element_index: int) -> int:
    if element is None:
        raise ValueError(
            f"Element {element_index:,} is None, as after a filter, but an index needs "
            "every element. Filter the data before it becomes the parent, or stream it."
        )
    value = feature_spec.get_feature(element, name, element_index)
    if type(value) is list or (type(value) is np.ndarray and value.ndim):
        return len(value)
    try:
        return len(feature_spec.to_array(value, allow_text=True))
    except feature_spec.FeatureValueError as error:
        raise error.with_context(name, element_index) from None


def check_finite_parent(parent: Any) -> None:
    arguments.reject_unindexable("parent", parent)
    if not isinstance(parent, grain.MapDataset):
        raise ValueError(
            f"parent is {type(parent).__name__}, but an index needs a "
            "grain.MapDataset. Pass one, or use a streaming packer."
        )
    if len(parent) >= sys.maxsize:
        raise ValueError(
            "parent is infinite, but lengths need a finite dataset. Call repeat() on "
            "the packed rows instead."
        )


@overload
def measure_lengths(
    parent: grain.MapDataset,
    features: str,
    *,
    num_threads: int = ...,
    num_workers: int = ...,
) -> Array: ...


@overload
def measure_lengths(
    parent: grain.MapDataset,
    features: list[str] | tuple[str, ...] | Mapping[str, Any],
    *,
    num_threads: int = ...,
    num_workers: int = ...,
) -> dict[str, Array]: ...


def measure_lengths(
    parent: grain.MapDataset,
    features: Any,
    *,
    num_threads: int = 16,
    num_workers: int = 0,
) -> Array | dict[str, Array]:
    """Returns the length of `features` in every element of `parent`.

    It reads each element once, in parallel, unless the source stores the lengths. It
    shows a progress bar if stderr is a terminal.

    >>> import grain
    >>> source = grain.MapDataset.source([{"x": [1, 2, 3]}, {"x": [4]}])
    >>> measure_lengths(source, "x")
    array([3, 1])
    >>> measure_lengths(source, ["x"])
    {'x': array([3, 1])}

    Args:
        parent: A finite dataset of dicts.
        features: One feature name, for one int64 array, or a collection of names, for
            a dict of such arrays.
        num_threads: The number of reader threads, which hide storage latency.
        num_workers: The number of reader processes, each with `num_threads` threads.
            They help if `parent` is CPU-bound in Python.
    """
    names = arguments.check_name_or_names("features", features)
    num_threads = arguments.check_integer("num_threads", num_threads, minimum=0)
    num_workers = arguments.check_integer("num_workers", num_workers, minimum=0)
    check_finite_parent(parent)
    lengths = measure_features(IndexedPipeline(parent), names, num_threads, num_workers)
    arrays = [array.astype(np.int64) for array in lengths]
    return arrays[0] if isinstance(features, str) else dict(zip(names, arrays))


def measure_features(
    parent: IndexedPipeline,
    names: Sequence[str],
    thread_count: int = 16,
    worker_count: int = 0,
) -> list[Array]:
    """Returns `[elements]` lengths for each of `names`, as int32 if they fit."""
    total = len(parent.dataset)
    if parent.fast_node.capabilities.knows_lengths:
        starts = range(0, total, _LOOKUP_CHUNK_SIZE)
        chunks = map(functools.partial(_look_up_chunk, parent, names), starts)
        delay = 1
    else:
        min_chunks = _MIN_CHUNKS_PER_THREAD * (thread_count or 1) * (worker_count or 1)
        chunk_size = max(1, min(_MAX_READ_CHUNK_SIZE, total // min_chunks))
        chunks = (
            grain.MapDataset.range(0, total, chunk_size)
            .map(functools.partial(_measure_chunk, parent, names, chunk_size))
            .to_iter_dataset(grain.ReadOptions(thread_count, 2 * thread_count))
            .mp_prefetch(grain.MultiprocessingOptions(num_workers=worker_count))
        )
        delay = 0
    lengths: Array = np.empty((len(names), total), np.int32)
    with make_progress_bar("Measuring", total, "elements", delay=delay) as bar:
        for start, chunk in chunks if total else ():
            if chunk.max(initial=0) >= 2**31:
                lengths = lengths.astype(np.int64, copy=False)
            lengths[:, start : start + chunk.shape[1]] = chunk
            bar.update(chunk.shape[1])
    return list(lengths)


def _look_up_chunk(
    parent: IndexedPipeline, names: Sequence[str], start: int
) -> tuple[int, Array]:
    """Like `_measure_chunk`, but takes the lengths from columns if it can."""

    def look_up_lengths() -> tuple[int, Array]:
        indices = np.arange(start, min(start + _LOOKUP_CHUNK_SIZE, len(parent.dataset)))
        table = parent.fast_node.locate_columns(indices, set(names))
        columns = [column for column in map(table.get, names) if column is not None]
        if len(columns) < len(names):
            raise errors.ColumnarReadUnsupportedError("a missing feature")
        return start, np.array([column.lengths for column in columns])

    return errors.read_with_fallback(
        look_up_lengths,
        lambda _: _measure_chunk(parent, names, _LOOKUP_CHUNK_SIZE, start),
    )


def _measure_chunk(
    parent: IndexedPipeline, names: Sequence[str], chunk_size: int, start: int
) -> tuple[int, Array]:
    """Returns `start`, and the `[names, elements]` lengths of the chunk there."""
    indices = range(start, min(start + chunk_size, len(parent.dataset)))
    read_element = parent.node.read_elements(np.array(indices))
    lengths = np.empty((len(names), len(indices)), np.int64)
    for k, element_index in enumerate(indices):
        element = read_element(k)
        for feature_index, name in enumerate(names):
            lengths[feature_index, k] = get_feature_length(element, name, element_index)
    return start, lengths


class LengthCache:
    """The lengths of each feature of `length_struct`, loaded or measured on demand.

    Attributes:
        is_user_provided: Whether the user passed `lengths`, which may be stale.
        digest: A digest of the lengths that does not depend on their dtype.
    """

    def __init__(
        self,
        parent: IndexedPipeline,
        lengths: Lengths | None,
        schema: Schema,
        cache_dir: str | None,
    ) -> None:
        self.is_user_provided = lengths is not None
        self._parent = parent
        self._names = schema.names
        self._cache_dir = cache_dir
        self._arrays: Sequence[Array] | None = None
        cache_key = None
        if lengths is not None:
            self._arrays = _check_lengths(lengths, schema, len(parent.dataset))
        else:
            _check_knows_lengths(parent, schema)
            cache_key = parent.fast_node.get_cache_key()
        if cache_key is None or cache_dir is None:
            self.digest = self._compute_digest()
        else:
            # If the source files are unchanged, a restart reads no length.
            stem = hash_text(f"{cache_key} {len(parent.dataset)} {self._names}")
            file_name = f"{stem}.digest"
            self.digest = load_or_build(cache_dir, file_name, self._compute_digest)
        self._file_name = f"{self.digest}.lengths"

    def __getstate__(self) -> dict[str, Any]:
        is_only_copy = self.is_user_provided and self._cache_dir is None
        return vars(self) if is_only_copy else vars(self) | {"_arrays": None}

    def get_arrays(self) -> Sequence[Array]:
        if self._arrays is not None:
            return self._arrays
        if self.is_user_provided and self._cache_dir is not None:
            self._arrays = load_or_build(
                self._cache_dir, self._file_name, self._remeasure_lengths
            )
        else:
            self._arrays = self._remeasure_lengths()
        return self._arrays

    def retain_arrays(self) -> None:
        """Keeps a copy of user-provided lengths, to plan later epochs from."""
        if not self.is_user_provided:
            return
        copy_arrays = functools.partial(copy_lengths, self.get_arrays())
        if self._cache_dir is None:
            self._arrays = copy_arrays()
        else:
            self._arrays = load_or_build(self._cache_dir, self._file_name, copy_arrays)

    def release_arrays(self) -> None:
        self._arrays = None

    def _compute_digest(self) -> str:
        if self._arrays is None:
            self._arrays = measure_features(self._parent, self._names)
        return _hash_lengths(self._arrays)

    def _remeasure_lengths(self) -> Sequence[Array]:
        arrays = measure_features(self._parent, self._names)
        if (digest := _hash_lengths(arrays)) != self.digest:
            raise ValueError(
                "The index must be rebuilt, but the lengths of parent have the digest "
                f"{digest}, not the planned {self.digest}. Create the dataset again."
            )
        return arrays


def _check_lengths(lengths: Lengths, schema: Schema, element_count: int) -> list[Array]:
    """Returns the lengths of each feature of `length_struct`, without copying them."""
    if not isinstance(lengths, Mapping):
        lengths = dict.fromkeys(schema.packed_names, lengths)
    values = dict(lengths)
    arguments.check_subset("lengths", values, "the features", schema.features)
    # Keyed by identity, so that features with one input share one array.
    arrays: dict[int, Array] = {}
    for name, value in values.items():
        if id(value) not in arrays:
            arrays[id(value)] = _check_length_array(name, value, element_count)
    if missing := [name for name in schema.packed_names if name not in values]:
        raise ValueError(
            f"lengths has {list(values)} but lacks {missing}. Measure those too."
        )
    ones = np.broadcast_to(1, element_count)
    return [arrays[id(values[n])] if n in values else ones for n in schema.names]


def _check_length_array(name: str, value: npt.ArrayLike, element_count: int) -> Array:
    array = np.asarray(value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths of {name!r} has shape {array.shape} and dtype {array.dtype}. "
            "Pass a 1-D integer array, such as `measure_lengths` returns."
        )
    if len(array) != element_count:
        raise ValueError(
            f"lengths of {name!r} has {len(array):,} entries, but parent has "
            f"{element_count:,} elements: index {min(len(array), element_count):,} is "
            "in only one of them. Measure the lengths again."
        )
    if array.dtype.kind == "f" or array.dtype == np.uint64:
        # NumPy promotes uint64 to float in arithmetic with signed integers.
        array = array.astype(np.int64)
    if array.min(initial=0) < 0:
        raise ValueError(
            f"lengths gives {name!r} of element {array.argmin():,} the length "
            f"{array.min()}. Lengths must be non-negative: measure them again."
        )
    return array


def _check_knows_lengths(parent: IndexedPipeline, schema: Schema) -> None:
    capabilities = parent.fast_node.capabilities
    # With an unsupported Grain version no parent can be parsed, so all are measured.
    if is_fast_path_usable() and (not capabilities.knows_lengths or schema.nested):
        reason = capabilities.fallback_reason or "this parent"
        raise ValueError(
            f"lengths is required: with {reason}, the lengths are unknown until every "
            "element is read. Pass lengths=grain_packing.measure_lengths(parent, "
            f"{list(schema.names)}), and store the result with np.save."
        )


def hash_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def _hash_lengths(lengths: Sequence[Array]) -> str:
    return hash_text(" ".join(map_distinct(_hash_array, lengths)))


def _hash_array(array: Array) -> str:
    digest = xxhash.xxh3_128()
    for start in range(0, len(array), _HASH_CHUNK_SIZE):
        chunk = array[start : start + _HASH_CHUNK_SIZE]
        digest.update(np.ascontiguousarray(chunk, "<i8").data)
    return digest.hexdigest()

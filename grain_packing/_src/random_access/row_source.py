"""What all row sources share: fingerprints, element specs and threaded reads."""

import abc
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from grain.experimental import ShapeDtypeStruct, get_element_spec

from grain_packing._src.core import fill, nesting
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array, FeatureSpec, is_real
from grain_packing._src.core.fingerprints import PipelineSignature, RowDigests
from grain_packing._src.core.interfaces import Batch, Pending, Prefix, RowSource
from grain_packing._src.core.prefetch import Deferred
from grain_packing._src.core.schema import Role, Schema
from grain_packing._src.grain_adapter.thread_pool import (
    AdaptiveThreadPool,
    ThreadedReader,
)

_MAX_ROWS_PER_READ = 128
_MAX_BYTES_PER_READ = 2**22
_MAX_THREADS = 16
_MAX_ROWS_PER_TASK = 32
# Format 1 holds a digest of this many first rows, so it must never change.
SAMPLED_ROW_COUNT = 4


class BaseRowSource(RowSource):
    """The common part of each `RowSource`.

    Attributes:
        epoch_count: How many passes over the data the rows are.
        has_stages: Whether `compute_row_digests` depends on `stop_row`.
        signature_has_sample: Whether the signature includes a sample of the data.
    """

    epoch_count = 1
    has_stages = False
    signature_has_sample = False

    @abc.abstractmethod
    def get_signature(self) -> PipelineSignature:
        """Returns what decides the rows. It does not change with more epochs."""

    @abc.abstractmethod
    def iterate_sources(self) -> Iterator["BuiltinRowSource"]:
        """Yields each source of this package whose rows may be among these."""

    def make_element_spec(self) -> Any:
        return get_row_spec(self.make_padding_rows(0))

    def count_epoch_rows(self) -> float:
        return self.row_count / self.epoch_count

    def compute_row_digests(self, stop_row: int) -> RowDigests:
        return RowDigests(rows=self.digest)

    @locked_cached_property
    def digest(self) -> str:
        """A digest of the signature and of the first rows, but of no path."""
        return self._compute_digest()

    def _compute_digest(self) -> str:
        digest = xxhash.xxh3_64(self.get_signature().format_all().encode())
        if not self.signature_has_sample:
            indices = np.arange(min(SAMPLED_ROW_COUNT, self.row_count))
            leaves = nesting.iterate_leaves(self.submit_rows(indices).result())
            arrays = {nesting.format_path(path): array for path, array in leaves}
            for name in sorted(arrays):
                digest.update(encode_for_digest(arrays[name]))
        return digest.hexdigest()


class BuiltinRowSource(BaseRowSource):
    """The source of a `RowMapDataset`: token rows, packed rows or a mixture.

    Attributes:
        corpus_names: The names of the datasets of rows that it reads.
        corpus_id_feature: The key of each row's index into `corpus_names`, or None.
    """

    corpus_names: Sequence[str] = ()
    corpus_id_feature: str | None = None

    def iterate_sources(self) -> Iterator["BuiltinRowSource"]:
        yield self

    @property
    def unsplittable_reason(self) -> str | None:
        """Completes "The rows cannot be split, because ...", or is None."""
        return None

    @abc.abstractmethod
    def describe_prefix(self, stop_row: int) -> Prefix:
        """Checkpoints hold its fields, so their names and values must never change."""

    @property
    def sample_row_limit(self) -> int:
        """A fingerprint samples rows below this index. It is 0 if none is needed."""
        return 0


def compute_rows_per_read(row_bytes: int) -> int:
    return max(1, min(_MAX_ROWS_PER_READ, _MAX_BYTES_PER_READ // max(1, row_bytes)))


def make_row_thread_pool() -> AdaptiveThreadPool:
    return AdaptiveThreadPool(_MAX_THREADS, expects_waits=True)


def submit_without_blocking(
    source: RowSource, row_indices: Array, pool: AdaptiveThreadPool
) -> Pending[Batch]:
    """Submits rows, on the threads of `pool` if the reads of `source` may block."""
    if source.rows_per_read > 1 or len(row_indices) == 1:
        return source.submit_rows(row_indices)
    task_size = min(_MAX_ROWS_PER_TASK, -(-len(row_indices) // _MAX_THREADS))
    parts = np.split(row_indices, range(task_size, len(row_indices), task_size))
    reader = ThreadedReader(
        pool,
        lambda indices: lambda k: source.submit_rows(parts[indices[k]]).result(),
        length=len(parts),
        buffer_size=len(parts),
    )
    reader.prefetch(0)
    return Deferred(
        lambda: concatenate_batches([reader.read(k) for k in range(len(parts))])
    )


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Returns the rows of all batches, which must have the same keys and shapes."""
    if len(batches) == 1:
        return batches[0]
    expected_shapes = get_row_shapes(batches[0])
    for shapes in map(get_row_shapes, batches[1:]):
        if shapes != expected_shapes:
            raise make_row_mismatch_error(expected_shapes, shapes)
    leaves = [dict(nesting.iterate_leaves(batch)) for batch in batches]

    def concatenate_leaf(path: nesting.Path) -> Array:
        parts = [arrays[path] for arrays in leaves]
        return join_arrays(np.concatenate, parts, nesting.format_path(path))

    return nesting.build_tree(batches[0], concatenate_leaf)


def join_arrays(
    join: Callable[[list[Array]], Array], arrays: list[Array], name: str
) -> Array:
    """Stacks or concatenates the `arrays` of the feature `name`, with no rounding."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        dtype = promote_dtypes(*dtypes)
        arrays = [cast_exactly(array, dtype, f"Feature {name!r}") for array in arrays]
    return join(arrays)


def promote_dtypes(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """Like NumPy's promotion, which however makes float64 of uint64 and signed ones."""
    promoted = np.result_type(*dtypes)
    are_integers = all(dtype.kind in "biu" for dtype in dtypes)
    return np.dtype(np.int64) if are_integers and promoted.kind == "f" else promoted


def cast_exactly(array: Array, dtype: np.dtype[Any], subject: str) -> Array:
    if array.dtype == dtype:
        return array
    if not FeatureSpec(dtype, array.shape[1:]).can_hold_values(array):
        raise ValueError(
            f"{subject} has {array.dtype} values from {array.min()!s:.50} to "
            f"{array.max()!s:.50}, which {dtype}, the common dtype of the rows, cannot "
            "hold. Give it one dtype in all rows."
        )
    return array.astype(dtype)


def repeat_row(row: Batch, count: int) -> Batch:
    """Returns `count` copies of a batch of one row."""
    return nesting.map_leaves(lambda array: array.repeat(count, axis=0), row)


def get_row_shapes(batch: Batch) -> dict[str, tuple[int, ...]]:
    leaves = nesting.iterate_leaves(batch)
    return {nesting.format_path(path): array.shape[1:] for path, array in leaves}


def count_bytes(batch: Batch) -> int:
    return sum(array.nbytes for _, array in nesting.iterate_leaves(batch))


def make_row_mismatch_error(expected: Any, actual: Any) -> ValueError:
    return ValueError(
        f"The rows of a batch must have identical keys and shapes, but one has "
        f"{expected} and another {actual}. Pack or pad them first."
    )


def infer_row_spec(parent: Any, schema: Schema) -> Any:
    elements = get_element_spec(parent)
    layouts = {}
    for name, feature in schema.features.items():
        layouts[name] = FeatureSpec(np.dtype(object))
        if feature.role is not Role.LISTED:
            spec = functools.reduce(operator.getitem, feature.path, elements)
            layouts[name] = FeatureSpec(np.dtype(spec.dtype), tuple(spec.shape[1:]))
    no_rows = fill.make_padding_rows(0, schema.add_specs(layouts))
    return get_row_spec(nesting.nest_features(no_rows, schema.nested))


def get_row_spec(batch: Any) -> Any:
    return nesting.map_leaves(lambda a: ShapeDtypeStruct(a.shape[1:], a.dtype), batch)


def add_batch_dimension(spec: Any, size: int | None) -> Any:
    return nesting.map_leaves(
        lambda s: ShapeDtypeStruct((size, *s.shape), s.dtype), spec
    )


def encode_for_digest(array: Array) -> bytes:
    if is_real(array.dtype):
        return array.astype("<f8").tobytes()
    # Any other object may have a different `repr` in each process.
    texts = [value for value in array.flat if isinstance(value, str | bytes)]
    return repr(texts).encode()

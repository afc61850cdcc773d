"""The index of all epochs of a packed dataset, and the row source that reads it."""

import functools
from typing import Any, NamedTuple

import numpy as np

from grain_packing._src.core import fill, fingerprints, nesting, plan
from grain_packing._src.core.concurrency import Mutex
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import PipelineSignature
from grain_packing._src.core.interfaces import Batch, Pending, Prefix
from grain_packing._src.core.prefetch import map_result
from grain_packing._src.core.progress_bar import make_progress_bar
from grain_packing._src.core.schema import Schema
from grain_packing._src.grain_adapter.parser import IndexedPipeline
from grain_packing._src.io.local import remove_stale_partials
from grain_packing._src.random_access.epoch import (
    BinPackMethod,
    ConcatSplitMethod,
    Epoch,
    LengthSummary,
    PlanningInput,
)
from grain_packing._src.random_access.index_cache import load_or_build
from grain_packing._src.random_access.lengths import LengthCache, Lengths, hash_text
from grain_packing._src.random_access.packed_rows import PackedRowReader
from grain_packing._src.random_access.row_source import BuiltinRowSource, infer_row_spec

# Limits on the epochs that stay memory-mapped. At least two always do.
_MAX_OPEN_EPOCHS = 1024
_MAX_OPEN_ELEMENTS = 2**28

# The summary, and the row count of each epoch. A single count applies to all epochs.
type _Metadata = tuple[LengthSummary, Array]


class IndexOptions(NamedTuple):
    """The arguments of an indexed packer, besides its parent, lengths and schema."""

    method: ConcatSplitMethod | BinPackMethod
    num_epochs: int | None
    row_multiple: int
    cache_dir: str | None


class RowIndex:
    """Plans rows by index. An unpickled copy reopens the index files, or rebuilds them.

    Attributes:
        plan_key: Changes whenever the plan of an epoch does.
        fingerprint: Also changes with the epoch count and the padding rows.
        row_count: The number of rows in all epochs, including padding rows.
        reader: Reads planned rows.
    """

    def __init__(
        self,
        parent: IndexedPipeline,
        lengths: Lengths | None,
        schema: Schema,
        options: IndexOptions,
    ) -> None:
        method, num_epochs, row_multiple, cache_dir = options
        self.parent = parent
        self.schema = schema
        self.options = options
        self.epoch_count = num_epochs or 1
        if cache_dir is not None:
            remove_stale_partials(cache_dir)
        self._lengths = LengthCache(parent, lengths, schema, cache_dir)
        # A larger `num_epochs` keeps this key, and so the files of earlier epochs.
        self.plan_key = hash_text(
            f"{self._lengths.digest} {schema.names} "
            f"{fingerprints.format_schema(schema)} "
            f"{schema.overlong} {method.format_settings()} {num_epochs is None}"
        )
        self.fingerprint = f"{self.plan_key}-{num_epochs or 0}-{row_multiple}"
        # Without `cache_dir`, these two stay in memory and are pickled.
        self._metadata: _Metadata | None = None
        self._unshuffled_epoch: Epoch | None = None
        self._open_index()
        if num_epochs is None:
            self._lengths.release_arrays()
        else:
            self._lengths.retain_arrays()

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        for name in ("_mutex", "_get_epoch", "_summary", "_epoch_starts", "reader"):
            del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open_index()

    @property
    def first_epoch_row_count(self) -> int:
        return self._epoch_starts.item(1)

    def plan_rows(self, row_indices: Array) -> plan.Plan:
        """Returns the plan of those rows, whose elements index the parent."""
        if len(self._epoch_starts) == 2:
            epoch_indices, offsets = np.divmod(row_indices, self._epoch_starts.item(1))
        else:
            epoch_indices = self._epoch_starts[1:].searchsorted(row_indices, "right")
            offsets = row_indices - self._epoch_starts[epoch_indices]
        epochs = sorted(set(epoch_indices.tolist()))
        if len(epochs) == 1:
            return self._plan_epoch_rows(epochs[0], offsets)
        plans = [self._plan_epoch_rows(i, offsets[epoch_indices == i]) for i in epochs]
        original_order = epoch_indices.argsort(kind="stable").argsort()
        return plan.take_rows(plan.join_plans(plans), original_order)

    def _plan_epoch_rows(self, epoch_index: int, row_offsets: Array) -> plan.Plan:
        epoch = self._mutex.run(self._get_epoch, epoch_index)
        index = epoch.plan_index
        if self.options.row_multiple == 1 or row_offsets.max() < index.row_count:
            return epoch.plan_rows(row_offsets)
        has_data = row_offsets < index.row_count
        data_plan = epoch.plan_rows(row_offsets[has_data])
        padding_plan = plan.make_padding_plan(1, len(self.schema.names))
        order = np.where(has_data, has_data.cumsum() - 1, data_plan.row_count)
        return plan.take_rows(plan.join_plans([data_plan, padding_plan]), order)

    def _open_index(self) -> None:
        """Creates the attributes that are local to a process, and not pickled."""
        _, _, row_multiple, cache_dir = self.options
        self._mutex = Mutex()
        epoch_limit = _MAX_OPEN_ELEMENTS // max(1, len(self.parent.dataset))
        cache_size = min(_MAX_OPEN_EPOCHS, max(2, epoch_limit))
        self._get_epoch = functools.lru_cache(cache_size)(self._load_epoch)
        if cache_dir is None:
            metadata = self._metadata = self._metadata or self._build_metadata()
        else:
            metadata = load_or_build(cache_dir, self.fingerprint, self._build_metadata)
        summary, row_counts = metadata
        self._summary = summary
        padded_counts = -(-row_counts // row_multiple) * row_multiple
        self._epoch_starts = plan.compute_offsets(padded_counts)
        repeat_count = self.epoch_count // len(row_counts)
        self.row_count = self._epoch_starts.item(-1) * repeat_count
        if not self._lengths.is_user_provided:
            # The parent's own lengths cannot be stale.
            summary = summary._replace(excluded=None)
        self.reader = PackedRowReader(self.parent, self.schema, summary)

    def _build_metadata(self) -> _Metadata:
        lengths = self._lengths.get_arrays()
        self._summary = LengthSummary.from_lengths(lengths, self.schema)
        if self.options.num_epochs is not None:
            row_count = self.options.method.count_fixed_rows(lengths, self.schema)
            if row_count is not None:
                return self._summary, np.array([row_count])
        row_counts = []
        with make_progress_bar("Planning", self.epoch_count, "epochs", delay=1) as bar:
            for epoch_index in range(self.epoch_count):
                row_counts.append(self._get_epoch(epoch_index).plan_index.row_count)
                bar.update()
        return self._summary, np.array(row_counts)

    def _load_epoch(self, epoch_index: int) -> Epoch:
        build = functools.partial(self._build_epoch, epoch_index)
        if self.options.num_epochs is None and self.options.cache_dir is None:
            self._unshuffled_epoch = self._unshuffled_epoch or build()
            return self._unshuffled_epoch
        file_name = f"{self.plan_key}.epoch-{epoch_index}"
        return load_or_build(self.options.cache_dir, file_name, build)

    def _build_epoch(self, epoch_index: int) -> Epoch:
        lengths = self._lengths.get_arrays()
        label, element_count = f"Planning epoch {epoch_index}", len(self.parent.dataset)
        with make_progress_bar(label, element_count, "elements", delay=1) as bar:

            def update_bar(fraction: float) -> None:
                bar.update(int(fraction * element_count))

            inputs = PlanningInput(lengths, self.schema, self._summary, update_bar)
            if self.options.num_epochs is None:
                return self.options.method.plan_unshuffled(inputs)
            return self.options.method.plan_shuffled(inputs, epoch_index)


class PackedRowSource(BuiltinRowSource):
    """The rows of an indexed packer. `class_name` names that packer in `repr`."""

    def __init__(self, class_name: str, index: RowIndex) -> None:
        self.index = index
        self.epoch_count = index.epoch_count
        self._class_name = class_name

    def __repr__(self) -> str:
        index = self.index
        return f"{self._class_name}({index.schema}, fingerprint={index.fingerprint!r})"

    @property
    def row_count(self) -> int:
        return self.index.row_count

    @property
    def rows_per_read(self) -> int:
        return self.index.reader.rows_per_read

    def submit_rows(self, row_indices: Array) -> Pending[Batch]:
        pending = self.index.reader.submit_plan(self.index.plan_rows(row_indices))
        return map_result(self._nest_features, pending)

    def make_padding_rows(self, row_count: int) -> Batch:
        arrays = fill.make_padding_rows(row_count, self.index.reader.schema)
        return self._nest_features(arrays)

    def make_element_spec(self) -> Any:
        return infer_row_spec(self.index.parent.dataset, self.index.schema)

    @property
    def unsplittable_reason(self) -> str | None:
        schema, method = self.index.schema, self.index.options.method
        features = schema.features.values()
        if isinstance(method, BinPackMethod):
            return "BinPackMapDataset keeps its examples whole"
        options = {
            "split_full_length_features=False": not method.split_full_length,
            "meta_features": bool(schema.meta_indices),
            "bos_features": any(feature.bos is not None for feature in features),
            "continue_positions": schema.continue_positions,
        }
        for option, is_set in options.items():
            if is_set:
                return f"the short rows would not follow {option}"
        return None

    @property
    def sample_row_limit(self) -> int:
        # A sample of later epochs would make each restore plan them again.
        return self.index.first_epoch_row_count

    def describe_prefix(self, stop_row: int) -> Prefix:
        index, method = self.index, self.index.options.method
        parent = index.parent.root.try_get_signature() or PipelineSignature()
        fields = {
            "is_bin_packed": isinstance(method, BinPackMethod),
            "length_struct": fingerprints.format_schema(index.schema),
            "overlong": index.schema.overlong,
            "seed": method.seed,
            "has_num_epochs": index.options.num_epochs is not None,
            "pad_rows_to_multiple_of": index.options.row_multiple,
            "element_count": len(index.parent.dataset),
            "parent": fingerprints.abbreviate_text(parent.format_all()),
            "plan_digest": index.plan_key,
        }
        return Prefix(fields)

    def get_signature(self) -> PipelineSignature:
        order = fingerprints.PACKED_ROWS.format(
            plan_key=self.index.plan_key, row_multiple=self.index.options.row_multiple
        )
        parent = self.index.parent.root.try_get_signature() or PipelineSignature()
        return PipelineSignature(order, parents=(parent,))

    def _nest_features(self, arrays: fill.FlatBatch) -> Batch:
        return nesting.nest_features(arrays, self.index.schema.nested)

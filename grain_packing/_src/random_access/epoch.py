"""Plans the rows of one epoch from the lengths of all elements.

Checkpoints hold row indices, so no plan here may ever change. A better plan needs a
new argument. Index files store `Epoch`, `LengthSummary` and `ExcludedElements`, so the
order of their fields is fixed too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from grain_packing._src.core import fingerprints, plan, validation
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import PlanIndex
from grain_packing._src.core.schema import Schema
from grain_packing._src.planning import bin_packing_offline
from grain_packing._src.planning.bin_packing import PackingItems
from grain_packing._src.planning.concat_split import plan_concat_split


class ExcludedElements(NamedTuple):
    """Elements that are in no row, since their lengths make them empty or dropped.

    With stale lengths, they would be lost silently. So each is verified whenever its
    owner is read: the next included element, or else the last included one.

    Attributes:
        element_indices: `[excluded]`, ascending.
        owner_indices: `[excluded]`, the element index of each owner.
        lengths: Per packed feature, `[excluded]` lengths.
    """

    element_indices: Array
    owner_indices: Array
    lengths: Sequence[Array]

    @classmethod
    def from_mask(
        cls, lengths: Sequence[Array], schema: Schema, is_excluded: Array
    ) -> Self:
        indices = is_excluded.nonzero()[0]
        run_ends = np.append(np.diff(indices) > 1, True).nonzero()[0]
        owners = (indices[run_ends] + 1).repeat(np.diff(run_ends, prepend=-1))
        is_trailing = owners == len(is_excluded)
        owners[is_trailing] -= np.count_nonzero(is_trailing) + 1
        return cls(indices, owners, _take_packed_lengths(lengths, schema, indices))

    def select_owned(self, owner_indices: Array) -> tuple[Array, list[Array]]:
        """Returns the `element_indices` and `lengths` that have those owners."""
        starts = self.owner_indices.searchsorted(owner_indices)
        stops = self.owner_indices.searchsorted(owner_indices, "right")
        owned, _ = plan.expand_ranges(starts, stops - starts)
        return self.element_indices[owned], [array[owned] for array in self.lengths]


class LengthSummary(NamedTuple):
    """The elements that a row depends on besides its own.

    Attributes:
        first_indices: The first included element, and the first in which each feature
            is not empty. The feature specs are inferred from them.
        first_lengths: Per packed feature, the lengths of those elements.
        excluded: The elements that are in no row, if there are any.
    """

    first_indices: Array
    first_lengths: Sequence[Array]
    excluded: ExcludedElements | None

    @classmethod
    def from_lengths(cls, lengths: Sequence[Array], schema: Schema) -> Self:
        """Also rejects the lengths that `overlong` forbids, and logs dropped tokens."""
        element_count = len(lengths[0])
        is_excluded, is_lossy = validation.classify_lengths(
            lengths, range(element_count), schema
        )
        if is_lossy is not None:
            validation.DroppedTokenCounter(schema).count_losses(lengths, is_lossy)
        validation.warn_if_meta_wastes_rows(lengths, schema)
        excluded = None
        first_included = 0
        if is_excluded is not None:
            excluded = ExcludedElements.from_mask(lengths, schema, is_excluded)
            first_included = int(is_excluded.argmin())
        first_indices = {first_included} if element_count else set()
        for feature_lengths in lengths:
            if element_count and not feature_lengths[first_included]:
                has_values = feature_lengths > 0
                if is_excluded is not None:
                    has_values &= ~is_excluded
                first_indices.add(max(first_included, int(has_values.argmax())))
        indices = np.array(sorted(first_indices), np.int64)
        return cls(indices, _take_packed_lengths(lengths, schema, indices), excluded)

    def list_included(self, element_count: int) -> Array | None:
        """Returns the indices of the elements in some row, or None if all are."""
        if self.excluded is None:
            return None
        return np.delete(np.arange(element_count), self.excluded.element_indices)


class Epoch(NamedTuple):
    """The planned rows of one pass over the parent.

    Attributes:
        plan_index: The rows, before the next two mappings. None is the identity.
        element_indices: The parent's index for each element of `plan_index`.
        row_order: The row of `plan_index` for each row of the epoch.
    """

    plan_index: PlanIndex
    element_indices: Array | None = None
    row_order: Array | None = None

    def plan_rows(self, row_indices: Array) -> plan.Plan:
        if self.row_order is not None:
            row_indices = self.row_order[row_indices].astype(np.int64, copy=False)
        row_starts, indices, extents = self.plan_index.plan_rows(row_indices)
        if self.element_indices is not None:
            indices = self.element_indices[indices]
        return plan.Plan(row_starts, indices.astype(np.int64, copy=False), extents)


class PlanningInput(NamedTuple):
    """The input of a packing method. `lengths` has one array for each feature."""

    lengths: Sequence[Array]
    schema: Schema
    summary: LengthSummary
    # Takes the fraction of the epoch that was planned since the last call.
    report_progress: Callable[[float], object]


class ConcatSplitMethod(NamedTuple):
    split_full_length: bool
    seed: int

    def format_settings(self) -> str:
        """Fingerprints hash this text. A new field may add to it only when set."""
        return fingerprints.CONCAT_SPLIT_METHOD.format(**self._asdict())

    def plan_unshuffled(self, inputs: PlanningInput) -> Epoch:
        return Epoch(self._build_index(inputs.lengths, inputs.schema))

    def plan_shuffled(self, inputs: PlanningInput, epoch_index: int) -> Epoch:
        lengths, schema, _, report_progress = inputs
        order = _make_compact_permutation(len(lengths[0]), [self.seed, epoch_index, 1])
        report_progress(0.5)
        index = self._build_index(copy_lengths(lengths, order), schema)
        report_progress(0.5)
        row_seed = [self.seed, epoch_index, 2]
        return Epoch(index, order, _make_compact_permutation(index.row_count, row_seed))

    def count_fixed_rows(self, lengths: Sequence[Array], schema: Schema) -> int | None:
        """Returns the row count of an epoch, or None if it depends on the shuffle."""
        if schema.meta_indices or schema.max_segments or not self.split_full_length:
            return None
        if set(plan.find_equivalent_features(lengths, schema.lengths)) != {0}:
            return None
        return -(-int(lengths[0].sum(dtype=np.int64)) // schema.lengths[0])

    def _build_index(self, lengths: Sequence[Array], schema: Schema) -> PlanIndex:
        split = self.split_full_length
        return plan_concat_split(lengths, schema, split_full_length=split)


class BinPackMethod(NamedTuple):
    """Has the methods of `ConcatSplitMethod`, with the same contracts."""

    seed: int

    def format_settings(self) -> str:
        return fingerprints.BIN_PACK_METHOD.format(seed=self.seed)

    def plan_unshuffled(self, inputs: PlanningInput) -> Epoch:
        lengths, schema, summary, _ = inputs
        included = summary.list_included(len(lengths[0]))
        index = bin_packing_offline.build_bin_pack_index(
            copy_lengths(lengths, included), schema, self.seed
        )
        row_order = plan.make_permutation(index.row_count, [self.seed, 1])
        return Epoch(index, included, row_order)

    def plan_shuffled(self, inputs: PlanningInput, epoch_index: int) -> Epoch:
        lengths, schema, summary, report_progress = inputs
        included = summary.list_included(len(lengths[0]))
        items = PackingItems.from_lengths(
            copy_lengths(lengths, included), schema, split=schema.overlong == "split"
        )
        loads, limits = items.compute_loads(schema)
        order = _make_compact_permutation(items.item_count, [self.seed, epoch_index, 1])
        shuffled_loads = np.array([load[order] for load in loads], np.int64)
        item_indices, row_starts = bin_packing_offline.pack_items(
            shuffled_loads, limits, lambda count: report_progress(count / len(order))
        )
        index = bin_packing_offline.ItemListIndex(
            items, order[item_indices], row_starts
        )
        row_seed = [self.seed, epoch_index, 2]
        row_order = _make_compact_permutation(index.row_count, row_seed)
        return Epoch(index, included, row_order)

    def count_fixed_rows(self, lengths: Sequence[Array], schema: Schema) -> None:
        return None


def map_distinct[T](function: Callable[[Array], T], arrays: Sequence[Array]) -> list[T]:
    """Maps over `arrays`. Features that share an array object share one result."""
    distinct = {id(array): array for array in arrays}
    results = {key: function(array) for key, array in distinct.items()}
    return [results[id(array)] for array in arrays]


def copy_lengths(lengths: Sequence[Array], indices: Array | None = None) -> list[Array]:
    """Copies the lengths at `indices`, or all, to isolate plans from mutation."""
    if indices is None:
        return map_distinct(np.array, lengths)
    return map_distinct(lambda array: array[indices], lengths)


def _take_packed_lengths(
    lengths: Sequence[Array], schema: Schema, element_indices: Array
) -> list[Array]:
    return [lengths[feature][element_indices] for feature in schema.packed_indices]


def _make_compact_permutation(count: int, seed: list[int]) -> Array:
    order = plan.make_permutation(count, seed)
    return order.astype(np.int32) if count < 2**31 else order

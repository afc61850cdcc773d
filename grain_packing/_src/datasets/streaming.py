"""The streaming packers, as Grain `IterDataset`s."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Unpack

import grain
from absl import logging
from grain.experimental import BOSHandling

from grain_packing._src.core import arguments
from grain_packing._src.core.fingerprints import PipelineSignature
from grain_packing._src.core.interfaces import HasSignature
from grain_packing._src.core.schema import Overlong, SharedOptions, make_schema
from grain_packing._src.grain_adapter import compat
from grain_packing._src.grain_adapter.parent import ParentIterator, to_iter_dataset
from grain_packing._src.planning import bin_packing_stream
from grain_packing._src.planning.concat_split import ConcatSplitPlanner
from grain_packing._src.random_access import row_source
from grain_packing._src.streaming.iterator import (
    BatchOptions,
    PackingIterator,
    PackingOptions,
)

# The `num_workers` of Grain's `mp_prefetch` if it gets no options.
_DEFAULT_WORKERS = 10


class PackIterDataset(compat.HasSpec, grain.IterDataset, HasSignature):
    """The rows of a streaming packer, or their batches."""

    def __init__(self, parent: Any, packing: PackingOptions, name: str) -> None:
        super().__init__(to_iter_dataset(parent))
        self._packing = packing
        self.schema = packing.schema
        self._name = name

    def __iter__(self) -> grain.DatasetIterator:
        parent = ParentIterator(self.parents[0])
        return PackingIterator(parent, self._packing, str(self))

    def batch(
        self,
        batch_size: int,
        *,
        drop_remainder: bool = False,
        batch_fn: Callable[[Sequence[Any]], Any] | None = None,
    ) -> grain.IterDataset:
        """Like Grain's `batch`, but it copies no rows and loses none to an error."""
        has_own_iterator = compat.is_overridden(self, PackIterDataset, "__iter__")
        if self._packing.batching is not None or has_own_iterator:
            return super().batch(
                batch_size, drop_remainder=drop_remainder, batch_fn=batch_fn
            )
        size = arguments.check_integer("batch_size", batch_size)
        batching = BatchOptions(size, drop_remainder, batch_fn)
        packing = self._packing._replace(batching=batching)
        return PackIterDataset(self.parents[0], packing, self._name)

    def mp_prefetch(
        self,
        options: grain.MultiprocessingOptions | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> grain.IterDataset:
        """Like Grain's, but it rejects a state saved with another `num_workers`."""
        options = options or grain.MultiprocessingOptions(num_workers=_DEFAULT_WORKERS)
        prefetched = super().mp_prefetch(options, *args, **kwargs)
        if prefetched is self:
            return self
        return WorkerCountIterDataset(prefetched, options.num_workers)

    def get_signature(self) -> PipelineSignature:
        # The packer's own state verifies its parent, and allows a mixture to change.
        return PipelineSignature()

    def __str__(self) -> str:
        text = f"{self._name}({self.schema})"
        batching = self._packing.batching
        return text if batching is None else f"{text}.batch({batching.size})"

    def make_element_spec(self) -> Any:
        parent, batching = self.parents[0], self._packing.batching
        if batching is None:
            return row_source.infer_row_spec(parent, self.schema)
        size, drop_remainder, batch_fn = batching
        if batch_fn is None:
            spec = row_source.infer_row_spec(parent, self.schema)
            batch_dimension = size if drop_remainder else None
            return row_source.add_batch_dimension(spec, batch_dimension)
        rows = PackIterDataset(parent, self._packing._replace(batching=None), "")
        batches = grain.IterDataset.batch(
            rows, size, drop_remainder=drop_remainder, batch_fn=batch_fn
        )
        return grain.experimental.get_element_spec(batches)


class ConcatThenSplitIterDataset(PackIterDataset):
    """Concatenates elements and splits them into rows of a fixed length.

    It replaces `grain.experimental.ConcatThenSplitIterDataset`. Each feature `f`
    that is not meta gets `f_segment_ids` (from 1; 0 is padding) and `f_positions`.

    >>> import grain
    >>> source = grain.MapDataset.source([{"x": [1, 2, 3]}, {"x": [4, 5]}])
    >>> for row in ConcatThenSplitIterDataset(source, length_struct={"x": 4}):
    ...     print(row["x"], row["x_segment_ids"], row["x_positions"])
    [1 2 3 4] [1 1 1 2] [0 1 2 0]
    [5 0 0 0] [1 0 0 0] [0 0 0 0]

    Args:
        parent: Flat dicts of arrays, lists or scalars. A `MapDataset` is read as
            its `to_iter_dataset()`.
        length_struct: The row length of each feature.
        meta_features: Features that are never split. They are repeated for each piece
            of an element, and get no segment IDs or positions.
        split_full_length_features: If False, an element that has a feature of exactly
            the row length, and none longer, gets its own row.
        bos_handling: Whether to replace the first token of each piece.
        bos_features: The features whose first token is replaced.
        bos_token_id: The replacement token.
        verify_resume: If False, a restore succeeds even if the parent's elements
            differ from those that it produced when the state was saved.
        **options: See `SharedOptions`.
    """

    def __init__(
        self,
        parent: grain.IterDataset | grain.MapDataset,
        *,
        length_struct: Mapping[str, int],
        meta_features: Collection[str] = (),
        split_full_length_features: bool = True,
        bos_handling: BOSHandling = BOSHandling.DO_NOTHING,
        bos_features: Collection[str] = (),
        bos_token_id: int | None = None,
        verify_resume: bool = True,
        **options: Unpack[SharedOptions],
    ) -> None:
        bos = parse_bos_options(bos_handling, bos_features, bos_token_id)
        schema = make_schema(length_struct, meta_features, options, bos=bos)
        split = arguments.check_flag(
            "split_full_length_features", split_full_length_features
        )
        verify = arguments.check_flag("verify_resume", verify_resume)
        planner = ConcatSplitPlanner(schema, split, strict=verify)
        packing = PackingOptions(schema, planner, verify)
        super().__init__(parent, packing, type(self).__name__)


class BinPackIterDataset(PackIterDataset):
    """Packs whole examples into rows of a fixed length, with little padding.

    >>> import grain
    >>> source = grain.MapDataset.source([{"x": [n] * n} for n in (2, 2, 3, 3)])
    >>> for row in BinPackIterDataset(source, length_struct={"x": 5}):
    ...     print(row["x"], row["x_segment_ids"])
    [2 2 3 3 3] [1 1 2 2 2]
    [2 2 3 3 3] [1 1 2 2 2]

    Args:
        parent: As for `ConcatThenSplitIterDataset`.
        length_struct: The row length of each feature. Features that no option
            names are omitted, with a warning.
        num_packing_bins: The size of the buffer of candidate examples, in rows.
        seed: The seed for the order of rows.
        shuffle_bins: Whether to shuffle the rows that are packed together.
        shuffle_bins_group_by_feature: A feature, such as the epoch, by whose mean
            value the shuffled rows are then sorted.
        keep_order: Whether to preserve the order of examples. A row then ends at the
            first example that does not fit, and the four options above have no effect.
        overlong: How to handle an example that is longer than a row: raise an
            "error", "split" it into pieces of the row length, "truncate" it, or
            "drop" it. The last two log the number of lost tokens.
        pack_alignment_struct: Per feature, the multiple at which segments start.
        meta_features: Features that are never split and get no segment IDs or
            positions. Entry i of a scalar feature belongs to segment i + 1. A feature
            that is not in `length_struct` is a list with one entry per segment.
        verify_resume: As for `ConcatThenSplitIterDataset`.
        **options: See `SharedOptions`.
    """

    def __init__(
        self,
        parent: grain.IterDataset | grain.MapDataset,
        *,
        length_struct: Mapping[str, Any],
        num_packing_bins: int = 128,
        seed: int = 0,
        shuffle_bins: bool = True,
        shuffle_bins_group_by_feature: str | None = None,
        keep_order: bool = False,
        overlong: Overlong = "error",
        pack_alignment_struct: Mapping[str, Any] | None = None,
        meta_features: Collection[str] = (),
        verify_resume: bool = True,
        **options: Unpack[SharedOptions],
    ) -> None:
        schema = make_schema(
            length_struct,
            meta_features,
            options,
            pack_alignment_struct=pack_alignment_struct,
            overlong=overlong,
            is_first_fit_compatible=True,
        )
        group_by = shuffle_bins_group_by_feature
        if group_by is not None:
            name = "shuffle_bins_group_by_feature"
            arguments.check_subset(name, [group_by], "the features", schema.features)
        bin_options = bin_packing_stream.BinPackOptions(
            bin_count=arguments.check_integer(
                "num_packing_bins", num_packing_bins, maximum=2**30
            ),
            seed=arguments.check_integer("seed", seed, minimum=0),
            shuffle=arguments.check_flag("shuffle_bins", shuffle_bins),
            group_by_feature=group_by,
            keep_order=arguments.check_flag("keep_order", keep_order),
        )
        verify = arguments.check_flag("verify_resume", verify_resume)
        planner = bin_packing_stream.BinPackPlanner(schema, bin_options)
        packing = PackingOptions(schema, planner, verify)
        super().__init__(parent, packing, type(self).__name__)


class WorkerCountIterDataset(compat.HasSpec, grain.IterDataset):
    """Wraps `mp_prefetch`, and rejects a state saved with another worker count.

    Grain would raise a bare `IndexError` or `KeyError` before any worker saw the state.
    """

    def __init__(self, parent: grain.IterDataset, worker_count: int) -> None:
        super().__init__(parent)
        self._worker_count = worker_count

    def __iter__(self) -> grain.DatasetIterator:
        return _WorkerCountIterator(self.parents[0].__iter__(), self._worker_count)

    def __str__(self) -> str:
        return "WorkerCountIterDataset"

    def make_element_spec(self) -> Any:
        return grain.experimental.get_element_spec(self.parents[0])


class _WorkerCountIterator(compat.PassThroughIterator):
    def __init__(self, parent: grain.DatasetIterator, worker_count: int) -> None:
        super().__init__(parent)
        self._worker_count = worker_count

    def set_state(self, state: dict[str, Any]) -> None:
        saved_count = len(state.get("iterators_in_use_states", ()))
        if saved_count != self._worker_count:
            raise ValueError(
                f"The state was saved with a worker count of {saved_count}, but "
                f"mp_prefetch has num_workers={self._worker_count}. Each worker packs "
                f"its own documents, so restore with num_workers={saved_count}. The "
                "indexed packers resume with any number of workers."
            )
        super().set_state(state)

    def __str__(self) -> str:
        return "WorkerCountIterator"


def parse_bos_options(
    handling: BOSHandling, features: Collection[str], token_id: Any
) -> dict[str, int]:
    """Returns, per feature, the token that replaces the first one of each piece."""
    arguments.check_choice("bos_handling", handling, BOSHandling)
    features = arguments.check_names("bos_features", features)
    if handling == BOSHandling.DO_NOTHING:
        if features or token_id is not None:
            raise ValueError(
                f"bos_features is {list(features)} and bos_token_id is {token_id!r}, "
                f"but bos_handling is {handling}. Omit both, or change bos_handling."
            )
        return {}
    if token_id is None:
        raise ValueError(
            f"bos_token_id is None, but it must be given if bos_handling is {handling}."
        )
    if not features:
        logging.warning(
            "bos_handling is %s, but bos_features is empty, so no token is replaced.",
            handling,
        )
    return dict.fromkeys(features, token_id)

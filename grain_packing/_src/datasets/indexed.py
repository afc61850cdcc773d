"""The packers with random access to their rows."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Unpack

import grain
from grain.experimental import BOSHandling

from grain_packing._src.core import arguments
from grain_packing._src.core.schema import Overlong, Schema, SharedOptions, make_schema
from grain_packing._src.datasets.streaming import parse_bos_options
from grain_packing._src.grain_adapter.parser import IndexedPipeline
from grain_packing._src.io.paths import Path, is_path
from grain_packing._src.random_access import row_index
from grain_packing._src.random_access.epoch import BinPackMethod, ConcatSplitMethod
from grain_packing._src.random_access.lengths import Lengths, check_finite_parent
from grain_packing._src.random_access.views import RowIndexMapDataset, RowMapDataset

# Row indices must fit in 63 bits.
_MAX_EPOCHS = 2**24


class Piece(NamedTuple):
    """The slice `[start:stop]` of a feature of `parent[element]`.

    Attributes:
        element: The index of the element in the packer's parent.
        start: The offset of the first token in the element.
        stop: The offset after the last token.
    """

    element: int
    start: int
    stop: int


class _PackMapDataset(RowMapDataset[row_index.PackedRowSource]):
    """The base class of the indexed packers."""

    def __init__(
        self,
        parent: grain.MapDataset,
        lengths: Lengths | None,
        schema: Schema,
        options: row_index.IndexOptions,
    ) -> None:
        check_finite_parent(parent)
        index = row_index.RowIndex(IndexedPipeline(parent), lengths, schema, options)
        source = row_index.PackedRowSource(type(self).__name__, index)
        super().__init__(source, RowIndexMapDataset([parent], source))

    @property
    def fingerprint(self) -> str:
        """A string that changes whenever the plan does."""
        return self.row_view.source.index.fingerprint

    def pieces(self, index: int, feature: str | None = None) -> list[Piece]:
        """Returns the piece in each segment of a row, without reading any element.

        Args:
            index: The row index, as in `rows[index]`.
            feature: The feature of the offsets. Defaults to the first non-meta one.
        """
        source = self.row_view.source
        schema = source.index.schema
        name = schema.packed_names[0] if feature is None else feature
        arguments.check_subset(
            "feature", [name], "the keys of length_struct", schema.names
        )
        plan = source.index.plan_rows(self.row_view.get_source_indices([index]))
        starts, stops, _ = plan.extents[schema.names.index(name)]
        element_indices = plan.element_indices.tolist()
        return list(map(Piece, element_indices, starts.tolist(), stops.tolist()))

    def __str__(self) -> str:
        if not self.row_view.is_reindexed:
            return f"{type(self).__name__}({self.row_view.source.index.schema})"
        return super().__str__()


def _make_index_options(
    method: ConcatSplitMethod | BinPackMethod,
    num_epochs: Any,
    row_multiple: Any,
    cache_dir: Any,
) -> row_index.IndexOptions:
    if num_epochs is not None:
        num_epochs = arguments.check_integer(
            "num_epochs", num_epochs, maximum=_MAX_EPOCHS
        )
    if cache_dir is not None:
        if not is_path(cache_dir) or "://" in os.fspath(cache_dir):
            raise ValueError(
                f"cache_dir is {cache_dir!r}. Pass the path of a local or mounted "
                "directory."
            )
        cache_dir = os.path.abspath(cache_dir)
    row_multiple = arguments.check_integer("pad_rows_to_multiple_of", row_multiple)
    return row_index.IndexOptions(method, num_epochs, row_multiple, cache_dir)


class ConcatThenSplitMapDataset(_PackMapDataset):
    """The rows of `ConcatThenSplitIterDataset`, with a length and random access.

    Its `fingerprint` and `pieces` are those of `BinPackMapDataset`.

    >>> import grain
    >>> source = grain.MapDataset.source([{"x": [1, 2, 3]}, {"x": [4, 5]}])
    >>> rows = ConcatThenSplitMapDataset(source, lengths=[3, 2], length_struct={"x": 4})
    >>> len(rows), rows[1]["x"]
    (2, array([5, 0, 0, 0]))

    Args:
        parent: A finite dataset with an element at every index.
        lengths: The length of each element: one integer array for all non-meta
            features, or a mapping from feature name to array, as `measure_lengths`
            returns. A meta feature that is omitted must be a scalar. Optional for
            this package's sources and a plain Hugging Face dataset, also behind
            shuffles, slices, concatenation, `NextTokenTargets` and `Truncate`.
        num_epochs: If set, the number of epochs in the dataset. Each epoch packs its
            own shuffle of the elements, and shuffles its rows.
        seed: The seed of those shuffles. Without `num_epochs` it has no effect.
        cache_dir: A directory in which to save the index, so that restarts, other
            hosts and workers reuse it.
        pad_rows_to_multiple_of: Appends padding rows to each epoch until its row count
            is a multiple of this value.
    """

    def __init__(
        self,
        parent: grain.MapDataset,
        *,
        length_struct: Mapping[str, Any],
        lengths: Lengths | None = None,
        num_epochs: int | None = None,
        cache_dir: Path | None = None,
        seed: int = 0,
        meta_features: Collection[str] = (),
        split_full_length_features: bool = True,
        bos_handling: BOSHandling = BOSHandling.DO_NOTHING,
        bos_features: Collection[str] = (),
        bos_token_id: int | None = None,
        pad_rows_to_multiple_of: int = 1,
        **options: Unpack[SharedOptions],
    ) -> None:
        split = arguments.check_flag(
            "split_full_length_features", split_full_length_features
        )
        bos = parse_bos_options(bos_handling, bos_features, bos_token_id)
        schema = make_schema(length_struct, meta_features, options, bos=bos)
        seed = arguments.check_integer("seed", seed, minimum=0)
        method = ConcatSplitMethod(split, seed)
        index_options = _make_index_options(
            method, num_epochs, pad_rows_to_multiple_of, cache_dir
        )
        super().__init__(parent, lengths, schema, index_options)


class BinPackMapDataset(_PackMapDataset):
    """Bin-packs whole examples over the entire dataset, with random access to rows.

    It has the options of `ConcatThenSplitMapDataset` for its index, and those of
    `BinPackIterDataset` for each row.

    >>> import grain
    >>> source = grain.MapDataset.source([{"x": [n] * n} for n in (2, 2, 3, 3)])
    >>> len(BinPackMapDataset(source, lengths=[2, 2, 3, 3], length_struct={"x": 5}))
    2

    Args:
        parent: A finite dataset with an element at every index.
        num_epochs: If set, the number of epochs in the dataset. Each epoch has its
            own rows, in a shuffled order. Set it for training, even to 1.
        seed: With `num_epochs`, determines which examples share a row. Without, it
            orders the rows, and mostly only breaks ties between equal lengths.
        length_struct: As for `BinPackIterDataset`.
        meta_features: As for `BinPackIterDataset`.
    """

    def __init__(
        self,
        parent: grain.MapDataset,
        *,
        length_struct: Mapping[str, Any],
        lengths: Lengths | None = None,
        num_epochs: int | None = None,
        cache_dir: Path | None = None,
        seed: int = 0,
        overlong: Overlong = "error",
        pack_alignment_struct: Mapping[str, int] | None = None,
        meta_features: Collection[str] = (),
        pad_rows_to_multiple_of: int = 1,
        **options: Unpack[SharedOptions],
    ) -> None:
        method = BinPackMethod(arguments.check_integer("seed", seed, minimum=0))
        schema = make_schema(
            length_struct,
            meta_features,
            options,
            pack_alignment_struct=pack_alignment_struct,
            overlong=overlong,
            is_first_fit_compatible=True,
        )
        index_options = _make_index_options(
            method, num_epochs, pad_rows_to_multiple_of, cache_dir
        )
        super().__init__(parent, lengths, schema, index_options)

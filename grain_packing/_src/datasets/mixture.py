"""A mixture of datasets of rows, in stages."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

import grain
import numpy as np

from grain_packing._src.core import arguments
from grain_packing._src.core.plan import MAX_COUNT
from grain_packing._src.core.schema import SEGMENT_IDS
from grain_packing._src.inspection.summary import format_table
from grain_packing._src.planning.mixture_schedule import Stage
from grain_packing._src.random_access.generic_rows import to_row_source
from grain_packing._src.random_access.mixture import MixtureRowSource
from grain_packing._src.random_access.row_source import get_row_shapes
from grain_packing._src.random_access.views import RowIndexMapDataset, RowMapDataset

Stages = Sequence[tuple[float, Mapping[str, float]]]


class MixtureMapDataset(RowMapDataset[MixtureRowSource]):
    """Mixes corpora of rows by weights that may change from stage to stage.

    Each corpus gives its rows in order, and continues across stages. After any number
    of rows of a stage, it is within 2 rows of its exact share.

    >>> import grain
    >>> numbers = grain.MapDataset.range(100).map(lambda n: {"x": n})
    >>> rows = MixtureMapDataset(
    ...     {"a": numbers, "b": numbers}, [(4, {"a": 1}), (40, {"a": 1, "b": 3})]
    ... )
    >>> rows.locate(4), rows.consumed(24)
    (('b', 0), {'a': 9, 'b': 15})

    Args:
        corpora: A `MapDataset` of rows for each name. Keys and shapes are identical,
            except that corpora without a `loss_mask` get one that is 1 on real tokens.
        stages: The number of rows and the weights of each stage. A name that is left
            out has the weight 0.
        corpus_id_feature: If set, the key under which each row gets an int32 index
            into `corpus_names`. Padding rows get -1.
    """

    def __init__(
        self,
        corpora: Mapping[str, grain.MapDataset],
        stages: Stages,
        *,
        corpus_id_feature: str | None = None,
    ) -> None:
        if corpus_id_feature is not None:
            arguments.check_name("corpus_id_feature", corpus_id_feature)
        corpora = arguments.check_mapping("corpora", corpora)
        for name, corpus in corpora.items():
            if not isinstance(corpus, grain.MapDataset):
                raise ValueError(
                    f"corpora[{name!r}] is {type(corpus).__name__}. Pass a "
                    "grain.MapDataset of rows, such as a TokenRowsMapDataset."
                )
        ordered = {name: corpora[name] for name in sorted(corpora)}
        sources = {name: to_row_source(corpus) for name, corpus in ordered.items()}
        parsed_stages = _parse_stages(stages, list(ordered))
        source = MixtureRowSource(sources, parsed_stages, corpus_id_feature)
        super().__init__(source, RowIndexMapDataset(list(ordered.values()), source))

    @property
    def corpus_names(self) -> list[str]:
        """The sorted names of all corpora, which `corpus_id_feature` indexes."""
        return list(self.row_view.source.corpus_names)

    def locate(self, index: int) -> tuple[str, int]:
        """Returns the corpus of `self[index]` and the row in it, without reading.

        Args:
            index: The row index in the mixture.
        """
        source = self.row_view.source
        row_indices = self.row_view.get_source_indices([index])
        corpus, row = source.schedule.locate_rows(row_indices)
        return source.corpus_names[corpus.item()], row.item()

    def consumed(self, row: int) -> dict[str, int]:
        """Returns how many rows each corpus has given before `row`.

        Args:
            row: A row index in the mixture, such as a checkpoint's `next_row`.
        """
        if self.row_view.is_reindexed:
            raise ValueError(
                "consumed was called on a slice, shuffle or repeat of a mixture. Call "
                "it on the mixture itself."
            )
        row = arguments.check_integer("row", row, minimum=0, maximum=len(self))
        source = self.row_view.source
        row_counts = source.schedule.count_consumed_rows(row)
        return dict(zip(source.corpus_names, row_counts.tolist()))

    def plan_table(self) -> str:
        """Returns the rows, tokens and epochs that each stage takes of each corpus."""
        source = self.row_view.source
        shapes = get_row_shapes(source.make_padding_rows(0))
        packed = [key for key in shapes if key.endswith(SEGMENT_IDS)] or list(shapes)
        length = math.prod(shapes[packed[0]][:1])
        consumed = source.schedule.consumed_before
        by_stage = dict(enumerate(np.diff(consumed, axis=0)))
        table = [["stage", "corpus", "rows", "tokens", "epochs"]]
        for stage, counts in [*by_stage.items(), ("all", consumed[-1])]:
            for corpus in counts.nonzero()[0].tolist():
                rows = counts.item(corpus)
                epochs = rows / source.corpora[corpus].count_epoch_rows()
                cells = [f"{rows:,}", f"{rows * length:,}", f"{epochs:.2f}"]
                table.append([str(stage), source.corpus_names[corpus], *cells])
        return format_table(table, label_count=2)

    def __str__(self) -> str:
        return "MixtureMapDataset"


def _parse_stages(stages: Any, names: list[str]) -> list[Stage]:
    corpus_indices = {name: index for index, name in enumerate(names)}
    parsed = []
    for stage_index, stage in enumerate(stages):
        label = f"stages[{stage_index}]"
        if not isinstance(stage, list | tuple) or len(stage) != 2:
            raise ValueError(f"{label} is {stage!r}. Pass a pair (num_rows, weights).")
        row_count = _parse_row_count(f"num_rows of {label}", stage[0])
        by_name = arguments.check_mapping(f"weights of {label}", stage[1])
        arguments.check_subset(label, by_name, "the corpora", corpus_indices)
        weights = {}
        for name, value in by_name.items():
            if weight := _parse_weight(f"{label}[{name!r}]", value):
                weights[corpus_indices[name]] = weight
        if not weights:
            raise ValueError(
                f"{label} has the weights {by_name}. Give one more than 0."
            )
        if row_count:
            parsed.append(Stage.from_weights(row_count, weights))
    total = sum(stage.row_count for stage in parsed)
    arguments.check_integer("The sum of the stages' rows", total, maximum=MAX_COUNT)
    return parsed


def _parse_row_count(argument_name: str, value: Any) -> int:
    is_whole_float = isinstance(value, float | np.floating) and value % 1 == 0
    row_count = int(value) if is_whole_float else value
    return arguments.check_integer(argument_name, row_count, minimum=0)


def _parse_weight(argument_name: str, value: Any) -> Fraction:
    number = np.asarray(value)[()] if hasattr(value, "dtype") else value
    is_real = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_real and 0 <= number < math.inf):
        raise ValueError(f"{argument_name} is {value!r}. Pass a finite weight >= 0.")
    # Parsed from their decimal digits, 0.3 and 0.7 are exactly 3 and 7 tenths.
    return Fraction(str(number))

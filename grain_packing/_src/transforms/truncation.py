"""Truncation of one feature or a pair to a maximum total length."""

import abc
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, get_args

import grain
import numpy as np

from grain_packing._src.core import arguments, fingerprints
from grain_packing._src.core.errors import InvalidDataError
from grain_packing._src.core.interfaces import ColumnTable, ColumnTransform
from grain_packing._src.transforms import access

Strategy = Literal["longest_first", "only_first", "only_second"]
AlignedFeatures = Mapping[str, str] | Collection[str]


class _Truncation(abc.ABC):
    def __init__(
        self,
        features: str | Sequence[str],
        *,
        max_length: int,
        strategy: Strategy = "longest_first",
        aligned_features: AlignedFeatures = (),
    ) -> None:
        names = arguments.check_name_or_names("features", features)
        arguments.check_choice("strategy", strategy, get_args(Strategy))
        if len(names) not in ((2,) if strategy == "only_second" else (1, 2)):
            raise ValueError(
                f"features is {list(names)} and strategy is {strategy!r}. Pass one "
                "feature or a pair; 'only_second' requires a pair."
            )
        if not isinstance(aligned_features, Mapping):
            aligned = arguments.check_names("aligned_features", aligned_features)
            if aligned and len(names) == 2:
                raise ValueError(
                    f"aligned_features is {list(aligned)}, which is ambiguous for two "
                    f"features. Pass a mapping, as in {{{aligned[0]!r}: {names[0]!r}}}."
                )
            aligned_features = dict.fromkeys(aligned, names[0])
        arguments.check_subset(
            "aligned_features", aligned_features.values(), "features", names
        )
        arguments.check_distinct(
            "features and aligned_features", [*names, *aligned_features]
        )
        self._max_length = arguments.check_integer("max_length", max_length)
        self._strategy = strategy
        # Maps each name in `features` to the features that are aligned with it.
        self._groups = {
            name: [key for key, primary in aligned_features.items() if primary == name]
            for name in names
        }

    def output_spec(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        result = dict(spec)
        for name in itertools.chain(self._groups, *self._groups.values()):
            result[name] = access.make_variable_length(spec[name])
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._format_arguments()})"

    def _format_arguments(self) -> str:
        return fingerprints.TRUNCATION.format(
            max_length=self._max_length, strategy=self._strategy, groups=self._groups
        )

    def _truncate_features(
        self, element: Mapping[str, Any], rng: np.random.Generator | None, ops: Any
    ) -> dict[str, Any]:
        values = [ops.get_sliceable(element, name) for name in self._groups]
        lengths = list(map(ops.get_length, values))
        result = dict(element)
        for (name, aligned_names), value, length, new_length in zip(
            self._groups.items(), values, lengths, self._compute_lengths(ops, *lengths)
        ):
            is_too_long = ops.any(new_length < length)
            start = self._choose_start(length - new_length, rng) if is_too_long else 0
            result[name] = value[start : start + new_length] if is_too_long else value
            for aligned_name in aligned_names:
                value = ops.get_sliceable(element, aligned_name)
                ops.check_length(value, aligned_name, name, length)
                result[aligned_name] = value[start : start + new_length]
        return result

    @abc.abstractmethod
    def _choose_start(self, removed_count: Any, rng: Any) -> Any:
        """Returns how many of `removed_count` tokens to remove from the left."""

    def _compute_lengths(self, ops: Any, first: Any, second: Any = 0) -> Sequence[Any]:
        """Returns the lengths `first` and `second` after truncation."""
        limit = self._max_length
        if self._strategy == "longest_first":
            # Closed form of removing one token at a time: the second feature keeps up
            # to `limit // 2` tokens, or more if the first does not need its half.
            second = ops.minimum(second, ops.maximum(limit // 2, limit - first))
            return ops.minimum(first, limit - second), second
        if self._strategy == "only_first":
            self._check_max_length(ops, 1, second)
            return ops.minimum(first, limit - second), second
        self._check_max_length(ops, 0, first)
        return first, ops.minimum(second, limit - first)

    def _check_max_length(self, ops: Any, feature_index: int, length: Any) -> None:
        if ops.any(length > self._max_length):
            raise InvalidDataError(
                f"Feature {list(self._groups)[feature_index]!r} has {np.max(length):,} "
                f"values, more than max_length={self._max_length:,}, and strategy="
                f"{self._strategy!r} does not truncate it. Increase max_length, or use "
                "'longest_first'."
            )


class Truncate(_Truncation, grain.transforms.Map, ColumnTransform):
    """Truncates one feature or a pair to a total length of at most `max_length`.

    A list stays a list, and an array is sliced without a copy.

    >>> Truncate(["a", "b"], max_length=5).map({"a": [1, 2, 3, 4], "b": [5, 6, 7, 8]})
    {'a': [1, 2, 3], 'b': [5, 6]}

    Args:
        features: One feature name, or a pair.
        max_length: The maximum sum of their lengths.
        strategy: "longest_first" truncates the longer feature, and the second on a
            tie, as BERT does. "only_first" and "only_second" truncate only that one.
        side: The end from which tokens are removed, "right" or "left".
        aligned_features: Maps other features to the one in `features` whose slice
            they share. A collection of names suffices if there is one feature.
    """

    def __init__(
        self,
        features: str | Sequence[str],
        *,
        max_length: int,
        strategy: Strategy = "longest_first",
        side: Literal["right", "left"] = "right",
        aligned_features: AlignedFeatures = (),
    ) -> None:
        super().__init__(
            features,
            max_length=max_length,
            strategy=strategy,
            aligned_features=aligned_features,
        )
        arguments.check_choice("side", side, ("right", "left"))
        self._side = side

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        return self._truncate_features(element, None, access.ELEMENT_OPS)

    def _format_arguments(self) -> str:
        return f"{super()._format_arguments()}, side={self._side!r}"

    def get_input_features(self) -> list[str]:
        return [*self._groups, *itertools.chain(*self._groups.values())]

    def map_columns(self, table: ColumnTable) -> ColumnTable:
        return self._truncate_features(table, None, access.COLUMN_OPS)

    def _choose_start(self, removed_count: Any, rng: None) -> Any:
        return removed_count if self._side == "left" else 0


class RandomTruncate(_Truncation, grain.transforms.RandomMap):
    """Truncates as `Truncate` does, but from both ends at random, as BERT does.

    Each token is removed from the left or the right with equal probability. It takes
    the arguments of `Truncate`, except `side`.

    >>> import grain
    >>> source = grain.MapDataset.source([{"a": list(range(100))}]).seed(0)
    >>> len(source.random_map(RandomTruncate("a", max_length=10))[0]["a"])
    10
    """

    def random_map(
        self, element: Mapping[str, Any], rng: np.random.Generator
    ) -> dict[str, Any]:
        return self._truncate_features(element, rng, access.ELEMENT_OPS)

    def _choose_start(self, removed_count: int, rng: np.random.Generator) -> int:
        return rng.binomial(removed_count, 0.5)

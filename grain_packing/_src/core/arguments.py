"""Validation of user arguments. A failure is a `ValueError` that names `argument`."""

import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np


def check_integer(
    argument: str, value: Any, minimum: int = 1, maximum: float = math.inf
) -> int:
    """Returns `value` as an int. `minimum` and `maximum` are inclusive."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and minimum <= int(value) <= maximum:
        return int(value)
    limits = f"{minimum} or more"
    if maximum < math.inf:
        limits = f"from {minimum} to {maximum:,}"
    raise ValueError(f"{argument} is {value!r}. Pass an integer, {limits}.")


def check_flag(argument: str, value: Any) -> bool:
    """Returns `value` as a bool. Rejects strings, since "False" is truthy."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ValueError(f"{argument} is {value!r}. Pass True or False.")
    return bool(value)


def check_choice(argument: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{argument} is {value!r}. Pass one of {list(choices)}.")


def check_names(argument: str, value: Any) -> tuple[str, ...]:
    """Returns a collection of feature names as a tuple."""
    if isinstance(value, str):
        raise ValueError(
            f"{argument} is the bare string {value!r}. Pass a collection: [{value!r}]."
        )
    names = tuple(value) if isinstance(value, Iterable) else (value,)
    if all(isinstance(name, str) for name in names):
        return names
    raise ValueError(f"{argument} is {value!r}. Pass a collection of feature names.")


def check_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{argument} is {value!r}. Pass the name of a feature.")
    return value


def check_name_or_names(argument: str, value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else check_names(argument, value)


def check_mapping(argument: str, value: Any) -> dict[str, Any]:
    """Returns a copy of a mapping keyed by feature name, or `{}` for None."""
    if value is None:
        return {}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    raise ValueError(f"{argument} is {value!r}. Pass a dict keyed by feature name.")


def check_subset(
    argument: str, names: Iterable[Any], description: str, valid_names: Collection[str]
) -> None:
    """Checks that all `names` are in `valid_names`, which `description` describes."""
    for name in names:
        if not isinstance(name, str) or name not in valid_names:
            raise ValueError(
                f"{argument} names {name!r}, which is not among {description}: "
                f"{list(valid_names)}. Use one of those, or remove it."
            )


def check_distinct(arguments: str, names: list[Any]) -> None:
    if len(set(check_names(arguments, names))) < len(names):
        raise ValueError(
            f"{arguments} contain duplicates: {names}. Give each feature one role only."
        )


def is_data_frame(data: Any) -> bool:
    return "DataFrame" in _get_class_names(data)


def reject_dataset_dict(argument: str, data: Any) -> None:
    if not _get_class_names(data).isdisjoint(["DatasetDict", "IterableDatasetDict"]):
        raise ValueError(
            f"{argument} is a {type(data).__name__} with the splits {list(data)}. "
            "Pass one split of it."
        )


def reject_unindexable(argument: str, data: Any) -> None:
    """Rejects containers that have a length but are not indexed by row."""
    reject_dataset_dict(argument, data)
    if is_data_frame(data):
        raise ValueError(
            f"{argument} is a DataFrame, which is indexed by column. Pass "
            "grain.MapDataset.source(grain_packing.ArrowDataSource(frame, columns))."
        )


def _get_class_names(data: Any) -> set[str]:
    return {cls.__name__ for cls in type(data).__mro__}

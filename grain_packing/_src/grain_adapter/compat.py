"""Access to the private attributes and modules of Grain."""

import abc
import copy
import functools
import importlib
import inspect
from typing import Any

import grain

# Its module is private, and varies by version.
_GrainToIterDataset: Any = type(grain.MapDataset.source([0]).to_iter_dataset())


class ToIterDataset(_GrainToIterDataset):
    """Grain's `to_iter_dataset()`, to extend. It is parsed as Grain's own class."""

    def __init__(
        self, parent: grain.MapDataset, read_options: grain.ReadOptions | None
    ) -> None:
        super().__init__(parent, read_options=read_options or grain.ReadOptions())


class HasSpec(abc.ABC):
    """Mixin for Grain's `get_element_spec`. It must be the first base class."""

    @abc.abstractmethod
    def make_element_spec(self) -> Any: ...

    @property
    def _element_spec(self) -> Any:
        return self.make_element_spec()


class ClosableIterator(grain.DatasetIterator):
    def check_open(self) -> None:
        if self._closed:
            self._assert_not_closed()


class PassThroughIterator(grain.DatasetIterator):
    """Forwards the elements and the state of its only parent."""

    _MUTATES_ELEMENT_SPEC = False

    def __next__(self) -> Any:
        return next(self._parent)

    def get_state(self) -> Any:
        return self._parent.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._parent.set_state(state)


def get_statistics(dataset_or_iterator: Any) -> Any:
    """Returns Grain's recorder of execution time and output specs."""
    return dataset_or_iterator._stats


def inherit_context(iterator: grain.DatasetIterator, child: Any) -> None:
    """Gives a new `iterator` and its ancestors the context of `child`."""
    # The context holds the pipeline's options and the worker index.
    iterator._ctx = child._ctx
    if get_grain_class_name(iterator) == "HFDatasetIterator":
        # Otherwise a restored iterator would shard the worker's shard again.
        iterator._sharded = True
        # The position from an earlier restore persists until the stream is read.
        if getattr(iterator._hf_ds, "_starting_state_dict", None) is not None:
            iterator._hf_ds._starting_state_dict = None
    for parent in iterator._parents:
        inherit_context(parent, child)


def replace_parent(iterator: grain.DatasetIterator, child: Any) -> None:
    child._parents = (iterator,)


def get_grain_class_name(value: Any) -> str | None:
    """Returns the class name if Grain defines it. Its module varies by version."""
    cls = _GrainToIterDataset if isinstance(value, ToIterDataset) else type(value)
    return cls.__name__ if cls.__module__.startswith("grain.") else None


@functools.cache
def import_private_module(name: str) -> Any:
    """Imports lazily, so that a moved module cannot break `import grain_packing`."""
    return importlib.import_module(f"grain._src.{name}")


def is_instrumented(dataset_or_iterator: Any) -> bool:
    """Returns whether debug mode, visualization or telemetry records each element."""
    default_type = import_private_module("python.dataset.stats")._DefaultStats
    has_telemetry = import_private_module("core.prometheus_monitoring")._initialized
    return has_telemetry or not isinstance(dataset_or_iterator._stats, default_type)


def add_to_statistics(child: Any, new_parent: grain.DatasetIterator) -> None:
    """Links the statistics of `new_parent` to those of `child`, if it has any."""
    if "_stats" in vars(child) and child._stats._parents:
        new_parent._stats._is_output = False
        child._stats._parents = [new_parent._stats]


def get_root_iterator(iterator: grain.DatasetIterator) -> Any:
    while len(iterator._parents) == 1:
        iterator = iterator._parents[0]
    return iterator


def copy_with_parent(dataset: Any, parent: Any) -> Any:
    # Naming a transform reads its source file. This caches the name for all copies.
    str(dataset)
    clone = copy.copy(dataset)
    clone._parents = (parent,)
    return clone


def is_overridden(dataset: Any, base: type, method_name: str) -> bool:
    """Returns whether the class of `dataset` overrides a method of `base`."""
    # Grain wraps the methods of each subclass, inherited ones included.
    method = inspect.unwrap(getattr(type(dataset), method_name))
    return method is not inspect.unwrap(getattr(base, method_name))

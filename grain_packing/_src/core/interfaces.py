"""The interfaces between the packages. Read this module first.

    streaming:      indices -locate-> spans -read-> Block -plan-> Plan -fill-> batch
    random access:  row indices -plan-> Plan -locate-> spans -read-> Block -fill-> batch

`Pending` is a read in flight, and `prefetch.Prefetcher` keeps several of them ahead.
A `PipelineNode` locates the elements of a Grain dataset, a `StreamPlanner` turns their
lengths into rows, and a `RowSource` gives rows by index.
"""

import abc
import operator
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol

from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import PipelineSignature, RowDigests
from grain_packing._src.core.plan import Plan
from grain_packing._src.core.ragged import Block, Ragged
from grain_packing._src.core.schema import Schema

# Has every key of the elements. A feature that was not requested is None.
type ColumnTable = dict[str, Ragged | None]
# Returns the element for the k-th of some indices, which it may read only then.
type ElementReader = Callable[[int], Any]
# Maps each key of a row to `[rows, length, ...]`. Meta features may be nested.
type Batch = dict[str, Any]


class Pending[T](Protocol):
    """A read that has been submitted. Dropping it cancels the read, if possible."""

    def result(self) -> T:
        """Waits for the read and returns its value. It is called at most once."""


class ReadCapabilities(NamedTuple):
    """How a pipeline can be read, up to some node.

    Attributes:
        fallback_reason: The first operation that gives no columns, or None.
        knows_lengths: Whether the columns have lengths before any token is read.
        has_exact_dtypes: Whether the columns have the same dtypes as the elements.
        source_count: The number of sources that it reads.
    """

    fallback_reason: str | None
    knows_lengths: bool = False
    has_exact_dtypes: bool = True
    source_count: int = 1


class PipelineNode(Protocol):
    """One dataset of a Grain pipeline, from `parse_pipeline`, read at many indices."""

    @property
    def capabilities(self) -> ReadCapabilities: ...

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        """Returns `features` of those elements, possibly over `LazyBuffer`s.

        Columns are only a speedup. After a `ColumnarReadUnsupportedError`,
        `read_elements` gives the same rows, or the error of the right element.
        """

    def read_elements(self, indices: Array) -> ElementReader: ...

    def get_signature(self) -> PipelineSignature: ...


class StreamPosition(Protocol):
    """What a stream has emitted, in terms of the parent's element indices."""

    @property
    def element_index(self) -> int:
        """The first element that planning still needs."""

    @property
    def stop_index(self) -> int:
        """One past the last element that any emitted row holds a part of."""

    def is_done(self, element_indices: Array) -> Array:
        """Returns a mask of the elements that planning no longer needs."""

    def is_split(self, element_indices: Array) -> Array:
        """Returns a mask of the elements whose remainder is due despite `overlong`."""

    def to_state(self) -> dict[str, Any]:
        """Returns the rest of the position, besides the two indices, as plain JSON."""


class PlannedRows(Protocol):
    """The next rows of a stream. The elements of its plans index the block."""

    @property
    def row_count(self) -> int: ...

    def get_plan(self, first_row: int, stop_row: int) -> Plan: ...

    def get_position(self, rows_done: int) -> StreamPosition: ...


class StreamPlanner(Protocol):
    """Plans a stream from lengths alone. All its state is in a `StreamPosition`.

    Attributes:
        name: Identifies the packer in checkpoints.
        settings: The options that, with the data, decide the rows.
    """

    name: str
    settings: str

    def plan_rows(
        self, block: Block, schema: Schema, position: Any, is_final: bool
    ) -> PlannedRows:
        """Returns the rows after `position` that no later element can change."""

    def make_start_position(self, element_index: int) -> StreamPosition:
        """Returns the position of a stream that starts at `element_index`."""

    def parse_position(
        self, element_index: int, stop_index: int, state: dict[str, Any]
    ) -> StreamPosition:
        """Reverses `StreamPosition.to_state`."""

    def adapt_position(self, position: Any, saved_settings: str) -> StreamPosition:
        """Converts a position saved under `saved_settings`, or rejects it."""


class Prefix(NamedTuple):
    """What decides a dataset's elements before some index, apart from its inputs.

    Attributes:
        fields: JSON values. They are ignored while only one input has been read.
        operations: Texts of the operations that reorder the elements of the inputs.
        input_stops: For each input, an index before which all its reads lie.
    """

    fields: Mapping[str, Any] = {}
    operations: Sequence[str] = ()
    input_stops: Sequence[int] = ()


class RowSource(Protocol):
    """Rows by index: token rows, packed rows, a mixture or any other `MapDataset`."""

    @property
    def row_count(self) -> int: ...

    @property
    def rows_per_read(self) -> int:
        """How many rows to read when one is requested. If 1, reads may block."""

    @property
    def is_local(self) -> bool:
        """Whether all rows are known to come from local or mounted token files."""
        return False

    def submit_rows(self, row_indices: Array) -> Pending[Batch]: ...

    def make_padding_rows(self, row_count: int) -> Batch: ...

    def compute_row_digests(self, stop_row: int) -> RowDigests:
        """Returns the digests of checkpoint format 1 at a positive `stop_row`."""


class PlanIndex(Protocol):
    """Rows that can be planned in any order. It is a named tuple of plain parts."""

    @property
    def row_count(self) -> int: ...

    def plan_rows(self, row_indices: Array) -> Plan: ...


class BulkSource(abc.ABC):
    """A random-access source that is faster if it knows many indices in advance."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def read_elements(self, indices: Array) -> ElementReader:
        index_list = indices.tolist()
        return lambda k: self[index_list[k]]


class ColumnSource(BulkSource):
    """A source that gives many elements at once."""

    @abc.abstractmethod
    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        """See `PipelineNode.locate_columns`."""

    def count_available(self, index: int) -> int:
        """Returns how many elements from `index` on a stream may locate at once."""
        return len(self) - index

    def get_cache_key(self) -> str | None:
        """Returns a text that changes whenever a length may have, or None."""
        return None


class ColumnStream(abc.ABC):
    """An `IterDataset` whose iterator reads the `ColumnSource` in its `source`.

    The iterator's state is `{"next_index": n}`.
    """

    @abc.abstractmethod
    def make_unshuffled_copy(self) -> Any:
        """Returns the same data with no seed and no sharding."""


class ColumnTransform(abc.ABC):
    """A `Map` that can transform many elements at once."""

    @abc.abstractmethod
    def map(self, element: Any) -> Any: ...

    @abc.abstractmethod
    def map_columns(self, table: ColumnTable) -> ColumnTable: ...

    @abc.abstractmethod
    def get_input_features(self) -> Collection[str]:
        """Returns the features whose values it needs."""


class HasSignature(abc.ABC):
    """A dataset of this package, which reports its own configuration."""

    @abc.abstractmethod
    def get_signature(self) -> PipelineSignature: ...


def is_builtin_type(value: Any, base: type) -> bool:
    """Returns whether `value` is a `base` of this package, not a user's subclass."""
    is_builtin = type(value).__module__.startswith("grain_packing.")
    return is_builtin and isinstance(value, base)


def normalize_index(index: Any, length: int) -> int:
    """Returns the non-negative index that a list of `length` would use."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"Index {index:,} is out of range for {length:,} elements.")
    return index % length


def parse_next_index(state: dict[str, Any], length: int) -> int:
    index = operator.index(state["next_index"])
    if not 0 <= index <= length:
        raise IndexError(f"next_index is {index:,}, but there are {length:,} elements.")
    return index

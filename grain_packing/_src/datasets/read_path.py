"""Reports whether a packer reads its parent in columns, and if not, why."""

import dataclasses
from typing import Any

import grain
import numpy as np

from grain_packing._src.core import conversion
from grain_packing._src.core.errors import InvalidDataError, read_with_fallback
from grain_packing._src.core.interfaces import PipelineNode
from grain_packing._src.core.schema import Schema
from grain_packing._src.datasets.streaming import PackIterDataset
from grain_packing._src.grain_adapter import parser
from grain_packing._src.grain_adapter.parent import ParentIterator
from grain_packing._src.random_access.generic_rows import GenericRowSource
from grain_packing._src.random_access.mixture import MixtureRowSource
from grain_packing._src.random_access.row_index import PackedRowSource
from grain_packing._src.random_access.row_source import BaseRowSource
from grain_packing._src.random_access.views import (
    RowIndexMapDataset,
    RowMapDataset,
    RowView,
)

_PROBED_ELEMENT_COUNT = 64


@dataclasses.dataclass(frozen=True, repr=False)
class ReadPath:
    """How a packer reads. It prints as a sentence.

    Attributes:
        ended_by: The first operation that needs each element as an object, or None.
    """

    ended_by: str | None

    @property
    def is_columnar(self) -> bool:
        """Whether it reads many elements at once, which is the fast path."""
        return self.ended_by is None

    def __repr__(self) -> str:
        if self.is_columnar:
            return "Read in columns."
        return f"Read element by element, because of {self.ended_by}."


def read_path(dataset: grain.MapDataset | grain.IterDataset) -> ReadPath:
    """Returns how the packer in a pipeline reads, or how one would read `dataset`.

    >>> import grain_packing
    >>> source = grain.MapDataset.source(grain_packing.TokenDataSource([1, 2, 3]))
    >>> read_path(source.shuffle(0))
    Read in columns.
    >>> read_path(source.shuffle(0).map(dict)).ended_by
    'MapMapDataset(transform=dict)'

    Args:
        dataset: A pipeline that ends in a packer, or the parent for one.
    """
    return ReadPath(_find_fallback_reason(dataset))


def _find_fallback_reason(dataset: Any) -> str | None:
    for node in parser.parse_pipeline(dataset).walk():
        if isinstance(node.dataset, PackIterDataset):
            return _probe_parent(node.dataset.parents[0], node.dataset.schema)
        if isinstance(node.dataset, RowMapDataset):
            return _probe_row_source(node.dataset.row_view.source)
        if isinstance(node.dataset, RowIndexMapDataset):
            return _probe_row_source(node.dataset.source)
    return _probe_parent(dataset, None)


def _probe_row_source(source: BaseRowSource) -> str | None:
    if isinstance(source, RowView):
        return _probe_row_source(source.source)
    if isinstance(source, PackedRowSource):
        return _probe_parent(source.index.parent.dataset, source.index.schema)
    if isinstance(source, MixtureRowSource):
        return next(filter(None, map(_probe_row_source, source.corpora)), None)
    return str(source.dataset) if isinstance(source, GenericRowSource) else None


def _probe_parent(parent: Any, schema: Schema | None) -> str | None:
    if schema is not None and not schema.is_flat:
        return "a nested meta feature, or one with no length"
    if isinstance(parent, grain.MapDataset):
        return _probe_node(parser.IndexedPipeline(parent).node, len(parent), schema)
    if not parser.is_fast_path_usable():
        return parser.UNKNOWN_GRAIN_VERSION
    if reason := parser.parse_pipeline(parent).capabilities.fallback_reason:
        return reason
    opened = ParentIterator(parent)
    try:
        assert opened.columnar_view is not None
        node, length, count_available = opened.columnar_view
        return _probe_node(node, length and count_available(0), schema)
    finally:
        opened.iterator.close()


def _probe_node(node: PipelineNode, length: int, schema: Schema | None) -> str | None:
    """Locates the first elements as a packer would, since their types matter too."""
    if node.capabilities.fallback_reason is not None or not length:
        return node.capabilities.fallback_reason
    indices = np.arange(min(length, _PROBED_ELEMENT_COUNT))

    def locate_columns() -> str | None:
        if schema is None:
            node.locate_columns(indices, node.locate_columns(indices, set()).keys())
        else:
            table = node.locate_columns(indices, schema.keys_to_read)
            conversion.select_columns(table, schema)
        return None

    return read_with_fallback(locate_columns, _describe_fallback)


def _describe_fallback(error: Exception) -> str:
    if isinstance(error, InvalidDataError):
        raise error
    return str(error)

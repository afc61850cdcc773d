"""The base of the sources whose documents are spans of token shards."""

import abc
import bisect
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from grain_packing._src.core import interfaces, lazy_buffer
from grain_packing._src.core.errors import read_with_fallback
from grain_packing._src.core.feature_spec import LOSS_MASK, Array
from grain_packing._src.core.interfaces import ColumnTable, ElementReader, Pending
from grain_packing._src.core.prefetch import Deferred, GroupedReader, map_result
from grain_packing._src.core.ragged import Columns, Ragged
from grain_packing._src.sources.token_files import TokenShard

# Limits on one grouped read of elements that are requested individually.
_MAX_GROUP_ELEMENTS = 512
_MAX_GROUP_TOKENS = 2**20


class ShardedSource(interfaces.ColumnSource):
    """A source whose documents are spans of its shards: files, or one array."""

    _feature: str
    _shards: Sequence[Any]
    _mask_shards: Sequence[TokenShard] = ()

    @abc.abstractmethod
    def locate_documents(self, indices: Any) -> tuple[Any, Any, Any]:
        """Returns the shard index, start and size, in tokens, for an int or `[n]`."""

    def __getitem__(self, index: int) -> dict[str, Array]:
        index = interfaces.normalize_index(index, len(self))
        shard_index, start, size = map(int, self.locate_documents(index))
        shard = self._shards[shard_index]
        if isinstance(shard, TokenShard):
            element = {self._feature: shard.read_tokens(start, size)}
        else:
            element = {self._feature: shard[start : start + size]}
        if self._mask_shards:
            mask_shard = self._mask_shards[shard_index]
            element[LOSS_MASK] = mask_shard.read_tokens(start, size)
        return element

    def locate_columns(self, indices: Array, features: Set[str]) -> ColumnTable:
        return {
            name: column if name == self._feature or name in features else None
            for name, column in self._locate_all_columns(indices).items()
        }

    def read_elements(self, indices: Array) -> ElementReader:
        read_separately = super().read_elements
        return read_with_fallback(
            lambda: self._read_in_groups(indices), lambda _: read_separately(indices)
        )

    def _read_in_groups(self, indices: Array) -> ElementReader:
        columns = self._locate_all_columns(indices)
        documents = columns[self._feature]
        token_groups = documents.size.cumsum() // _MAX_GROUP_TOKENS
        starts_group = np.arange(len(indices)) % _MAX_GROUP_ELEMENTS == 0
        starts_group[1:] |= token_groups[1:] != token_groups[:-1]
        # A long document is a group by itself.
        starts_group[1:] |= documents.size[:-1] >= _MAX_GROUP_TOKENS
        boundaries = [*starts_group.nonzero()[0].tolist(), len(indices)]

        def get_group_stop(index: int) -> int:
            return boundaries[bisect.bisect_right(boundaries, index)]

        def submit_items(first: int, stop: int) -> Pending[list[Any]]:
            if stop - first == 1:
                return Deferred(lambda: [self[indices.item(first)]])
            group = {name: columns[name].take(slice(first, stop)) for name in columns}
            return map_result(self._split_elements, lazy_buffer.submit_columns(group))

        return GroupedReader(
            submit_items, get_group_stop, len(indices), is_sequential=True
        ).get_item

    def _split_elements(self, columns: Columns) -> list[Any]:
        values = [col.spans.get_slices(col.buffers) for col in columns.values()]
        if not self._mask_shards:
            return [{self._feature: tokens} for tokens in values[0]]
        return [{self._feature: ids, LOSS_MASK: mask} for ids, mask in zip(*values)]

    def _locate_all_columns(self, indices: Array) -> Columns:
        shard_indices, starts, sizes = self.locate_documents(indices)
        buffer_indices = None if len(self._shards) == 1 else shard_indices
        shards_by_name = {self._feature: self._shards}
        if self._mask_shards:
            shards_by_name[LOSS_MASK] = self._mask_shards
        return {
            name: Ragged(shards, buffer_indices, starts, sizes).prune_buffers()
            for name, shards in shards_by_name.items()
        }

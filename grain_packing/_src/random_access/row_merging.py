"""Merges the rows of a mixture's corpora into batches with one set of keys."""

from collections.abc import Mapping

import numpy as np

from grain_packing._src.core import nesting
from grain_packing._src.core.feature_spec import LOSS_MASK, Array
from grain_packing._src.core.interfaces import Batch
from grain_packing._src.core.schema import SEGMENT_IDS
from grain_packing._src.random_access import row_source
from grain_packing._src.random_access.row_source import get_row_shapes


class RowMerger:
    """Checks keys and shapes, supplies a missing loss mask, and unifies dtypes.

    Attributes:
        padding_row: One row of padding, in dtypes that hold those of every corpus.
    """

    def __init__(self, padding_rows: Mapping[str, Batch]) -> None:
        """`padding_rows` has a batch of one row for each corpus name."""
        masked_names = [name for name, row in padding_rows.items() if _has_mask(row)]
        self._reference_name = (masked_names or list(padding_rows))[0]
        self.padding_row = padding_rows[self._reference_name]
        self._shapes = get_row_shapes(self.padding_row)
        arrays = dict(nesting.iterate_leaves(self.padding_row))
        for name, row in padding_rows.items():
            for path, array in nesting.iterate_leaves(self._complete_batch(name, row)):
                dtype = row_source.promote_dtypes(arrays[path].dtype, array.dtype)
                arrays[path] = arrays[path].astype(dtype, copy=False)
        self.padding_row = nesting.build_tree(self.padding_row, arrays.__getitem__)

    def merge_batches(self, batches: Mapping[str, Batch], groups: list[Array]) -> Batch:
        """Returns one batch, with the k-th of `batches` at the rows `groups[k]`."""
        templates = dict(nesting.iterate_leaves(self.padding_row))
        leaves = {
            name: dict(nesting.iterate_leaves(self._complete_batch(name, batch)))
            for name, batch in batches.items()
        }

        def merge_leaf(path: nesting.Path) -> Array:
            dtype, key = templates[path].dtype, nesting.format_path(path)
            parts = [
                row_source.cast_exactly(
                    arrays[path], dtype, f"Feature {key!r} of the corpus {name!r}"
                )
                for name, arrays in leaves.items()
            ]
            if len(parts) == 1:
                return parts[0]
            row_count = sum(map(len, groups))
            merged = np.empty((row_count, *templates[path].shape[1:]), dtype)
            for part, positions in zip(parts, groups):
                merged[positions] = part
            return merged

        return nesting.build_tree(self.padding_row, merge_leaf)

    def _complete_batch(self, name: str, batch: Batch) -> Batch:
        """Returns `batch` with the keys of `padding_row`, or raises."""
        if _has_mask(self.padding_row) and not _has_mask(batch):
            batch = self._add_loss_mask(batch)
        shapes = get_row_shapes(batch)
        if shapes == self._shapes:
            return batch
        # The mask comes last, since another difference may be why it is missing.
        keys = sorted(self._shapes | shapes, key=LOSS_MASK.__eq__)
        key = next(key for key in keys if shapes.get(key) != self._shapes.get(key))
        actual, expected = (
            f"the key {key!r} with shape {row[key]}"
            if key in row
            else f"no key {key!r}"
            for row in (shapes, self._shapes)
        )
        raise ValueError(
            f"Rows of the corpus {name!r} have {actual}, but those of "
            f"{self._reference_name!r} have {expected}. Pack all corpora with the same "
            "options, or add or remove the key with a map."
        )

    def _add_loss_mask(self, batch: Batch) -> Batch:
        """Adds a mask of the real tokens, if segment IDs show which those are."""
        shapes = get_row_shapes(batch)
        keys = [
            key
            for key in shapes
            if key.endswith(SEGMENT_IDS) and shapes[key] == self._shapes.get(LOSS_MASK)
        ]
        if len(keys) > 1:
            keys = [key for key in keys if key == f"targets{SEGMENT_IDS}"]
        if not keys or keys[0] not in batch:
            return batch
        return {**batch, LOSS_MASK: batch[keys[0]] != 0}


def _has_mask(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and LOSS_MASK in batch

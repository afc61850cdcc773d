"""Buffers validated elements for the planner, and returns errors in element order."""

import weakref
from collections.abc import Iterator

import numpy as np

from grain_packing._src.core import conversion, fill, validation
from grain_packing._src.core.conversion import ElementError
from grain_packing._src.core.interfaces import StreamPosition
from grain_packing._src.core.lazy_buffer import is_lazy
from grain_packing._src.core.plan import Extent
from grain_packing._src.core.ragged import Block
from grain_packing._src.core.schema import Schema
from grain_packing._src.streaming.block_reader import BlockReader

_MAX_CONSECUTIVE_SKIPS = 1_000_000
# Limits on the lookahead that infers the spec of a feature that has only been empty.
_MAX_LOOKAHEAD_ELEMENTS = 4096
_MAX_LOOKAHEAD_SCALARS = 2**22


class ElementBuffer:
    """The elements that have been read and that some row still needs.

    Attributes:
        schema: The schema, with the feature specs inferred so far.
        is_exhausted: Whether the parent's last element has been added.
        losses: Counts what `overlong` has dropped or truncated.
    """

    def __init__(
        self,
        reader: BlockReader,
        schema: Schema,
        start: StreamPosition,
        get_declared_spec: validation.DeclaredSpecLookup,
    ) -> None:
        self.schema = schema
        self.is_exhausted = False
        self.losses = validation.DroppedTokenCounter(schema)
        # Logs the final count even if the stream is abandoned before its end.
        weakref.finalize(self, self.losses.log_losses)
        self._reader = reader
        self._start = start
        self._blocks: list[Block] = []
        self._pending_items: Iterator[Block | Exception] = iter(())
        self._first_skipped = start.stop_index
        self._get_declared_spec = get_declared_spec
        self._lookahead_elements = _MAX_LOOKAHEAD_ELEMENTS
        self._lookahead_scalars = _MAX_LOOKAHEAD_SCALARS

    def read_scalars(self, scalar_count: int) -> Exception | None:
        """Adds at least `scalar_count` scalars, up to the end or a returned error."""
        while True:
            for item in self._pending_items:
                if isinstance(item, Exception):
                    return item
                self._blocks.append(item)
                scalar_count -= int(item.count_scalars().sum())
            if self._reader.is_exhausted:
                break
            if scalar_count <= 0 and self.schema.has_all_specs:
                return None
            self._pending_items = self._read_items()
        self.is_exhausted = True
        empty_block = Block({}, np.zeros(0, np.int64))
        schema = validation.infer_feature_specs(empty_block, self.schema, is_last=True)
        self._set_schema(schema)
        return None

    def get_block(self) -> Block | None:
        """Returns the elements, if there are any and every feature spec is known."""
        if not self._blocks or not self.schema.has_all_specs:
            return None
        self._blocks = [Block.join(self._blocks)]
        return self._blocks[0]

    def release_elements(self, position: StreamPosition) -> None:
        """Drops the elements that planning from `position` no longer needs."""
        (block,) = self._blocks
        block = block.take((~position.is_done(block.element_indices)).nonzero()[0])
        self._blocks = [block] if block.size else []
        self._reader.trim_replay_log(position.element_index)

    def _read_items(self) -> Iterator[Block | Exception]:
        for item in self._reader.read_blocks(self.schema):
            if isinstance(item, Block):
                yield from self._process_block(item)
            elif not isinstance(item, ElementError):
                yield item
            elif not self._start.is_done(np.array([item.element_index]))[0]:
                yield item.error
        first, stop = self._first_skipped, self._reader.replay_log.stop
        if stop - first >= _MAX_CONSECUTIVE_SKIPS:
            self._first_skipped = stop
            yield ValueError(
                f"Elements {first:,} to {first + _MAX_CONSECUTIVE_SKIPS - 1:,} were "
                f"all empty or dropped. The limit is {_MAX_CONSECUTIVE_SKIPS:,} such "
                "consecutive elements. Check the transform that produces "
                f"{self.schema.packed_names}, or filter those elements out."
            )

    def _process_block(self, block: Block) -> Iterator[Block | Exception]:
        if block.element_indices[0] < self._start.stop_index:
            block = block.take(~self._start.is_done(block.element_indices))
        while block.size and not self.schema.has_all_specs:
            # The end of the lookahead must not depend on the block size.
            scalar_ends = block.count_scalars().cumsum()
            count = int(scalar_ends.searchsorted(self._lookahead_scalars)) + 1
            count = min(count, self._lookahead_elements)
            yield from self._separate_errors(block.take(slice(count)))
            block = block.take(slice(count, None))
        yield from self._separate_errors(block)

    def _separate_errors(self, block: Block) -> Iterator[Block | Exception]:
        """Yields the valid parts of `block`, and the error of each invalid element."""

        def validate_slice(part: slice) -> Block:
            return self._validate_block(block.take(part))

        for item in conversion.isolate_errors(validate_slice, block.element_indices):
            if isinstance(item, ElementError):
                yield item.error
            elif item.size:
                self._first_skipped = item.element_indices.item(-1) + 1
                yield item

    def _validate_block(self, block: Block) -> Block:
        """Returns the elements to pack. It has no side effect if it raises."""
        schema = self.schema
        validation.check_aligned_lengths(block, schema)
        lengths = block.get_lengths(schema.names)
        is_split = self._start.is_split(block.element_indices)
        # The remainder of an example that was split under other options is still due.
        for index in schema.packed_indices if is_split.any() else ():
            lengths[index] = np.where(is_split, 1, lengths[index])
        masks = validation.classify_lengths(lengths, block.element_indices, schema)
        kept = _apply_overlong(block, masks, schema)
        if kept.size and not schema.has_all_specs:
            kept = self._infer_specs_and_check(kept)
        elif kept.size:
            kept = validation.check_values(kept, schema)
        if masks.is_lossy is None:
            return kept
        self.losses.count_losses(lengths, masks.is_lossy)
        # A few kept tokens must not keep a much larger buffer alive.
        is_sparse = 0 < 2 * kept.count_scalars().sum() < block.count_scalars().sum()
        is_loaded = not any(map(is_lazy, kept.columns.values()))
        should_compact = is_sparse and is_loaded and self.schema.has_all_specs
        return kept.compact() if should_compact else kept

    def _infer_specs_and_check(self, block: Block) -> Block:
        elements_left = self._lookahead_elements - block.size
        scalars_left = self._lookahead_scalars - int(block.count_scalars().sum())
        is_last = elements_left <= 0 or scalars_left <= 0
        schema = validation.infer_feature_specs(
            block,
            self.schema,
            is_last=is_last,
            get_declared_spec=self._get_declared_spec,
        )
        block = validation.check_values(block, schema)
        self._lookahead_elements, self._lookahead_scalars = elements_left, scalars_left
        self._set_schema(schema)
        return block

    def _set_schema(self, schema: Schema) -> None:
        if schema.has_all_specs and not self.schema.has_all_specs:
            # A `Filler` that preceded its feature's first value gets that shape now.
            self._blocks = [validation.check_values(b, schema) for b in self._blocks]
        self.schema = schema


def _apply_overlong(
    block: Block, masks: validation.OverlongMasks, schema: Schema
) -> Block:
    """Truncates and excludes the elements of `block` that `masks` select."""
    if schema.overlong == "truncate" and masks.is_lossy is not None:
        extents = []
        for lengths, limit in zip(block.get_lengths(schema.names), schema.lengths):
            stop = np.where(masks.is_lossy, np.minimum(lengths, limit), lengths)
            extents.append(Extent(np.zeros_like(stop), stop, lengths))
        columns = fill.slice_pieces(block.columns, extents, schema)
        block = Block(columns, block.element_indices)
    return block if masks.is_excluded is None else block.take(~masks.is_excluded)

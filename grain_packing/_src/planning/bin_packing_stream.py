"""Bin packing of a stream, and the stream positions from which it resumes.

A position records which examples were emitted, which is valid under any options.
`_PendingItems` converts between positions and the items of `bin_packing`.
"""

import bisect
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from grain_packing._src.core import fingerprints
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fill import slice_pieces
from grain_packing._src.core.lazy_buffer import read_column
from grain_packing._src.core.plan import Extent, Plan, compute_offsets, make_permutation
from grain_packing._src.core.ragged import Block
from grain_packing._src.core.schema import Schema
from grain_packing._src.planning.bin_packing import (
    ItemsByRow,
    PackingItems,
    RowLimits,
    flatten_rows,
    pack_in_rounds,
)

_COMPACT_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class _Remainder(NamedTuple):
    """An unemitted part of a split example, which a state holds as a JSON pair.

    Attributes:
        element_index: The index of the example in the parent.
        spans: Per packed feature, the start and stop offsets of the part.
    """

    element_index: int
    spans: dict[str, list[int]]


class _EmittedSet(NamedTuple):
    """The elements that some rows contain.

    Attributes:
        bitmap: In hex, a bit for each element from the position's `element_index` on.
            It is set if the element is started: excluded, or at least partly emitted.
        remainders: The unemitted parts of the started elements.
    """

    bitmap: str = ""
    remainders: Sequence[_Remainder] = ()

    @classmethod
    def from_text(cls, bitmap: str, remainders: str) -> Self:
        bytes.fromhex(bitmap)  # Rejects a malformed state now, not on first use.
        return cls(bitmap, tuple(_Remainder(*pair) for pair in json.loads(remainders)))

    def encode_remainders(self) -> str:
        if not self.remainders:
            return "[]"
        return _COMPACT_ENCODER.encode(self.remainders)

    def is_started(self, bit_indices: Array) -> Array:
        """Looks up bits. Elements before the bitmap are started, later ones are not."""
        bits = np.concatenate([[True], _decode_bitmap(self.bitmap), [False]])
        return bits.take(bit_indices + 1, mode="clip")


class _BinPackPosition(NamedTuple):
    """The `StreamPosition` of bin packing.

    `emitted` alone determines the remaining examples. `before_round` lets the same
    planner repeat the current round, and so emit the rows of an uninterrupted run.

    Attributes:
        element_index: The first element that was not fully emitted before the round.
        stop_index: One past the last element of which any part was emitted.
        round_index: The current round, which seeds the order of its rows.
        before_round: What the earlier rounds emitted.
        emitted: What all rows so far emitted.
    """

    element_index: int
    stop_index: int
    round_index: int = 0
    before_round: _EmittedSet = _EmittedSet()
    emitted: _EmittedSet = _EmittedSet()

    def is_done(self, element_indices: Array) -> Array:
        is_started = self.before_round.is_started(element_indices - self.element_index)
        return is_started & ~self.is_split(element_indices)

    def is_split(self, element_indices: Array) -> Array:
        remainders = self.before_round.remainders
        if not remainders:
            return np.zeros(len(element_indices), bool)
        return np.isin(element_indices, [part.element_index for part in remainders])

    def to_state(self) -> dict[str, Any]:
        # Values of variable size are text: Grain requires one structure at every step.
        return {
            "round": self.round_index,
            "done_before_round": self.before_round.bitmap,
            "rests_before_round": self.before_round.encode_remainders(),
            "done": self.emitted.bitmap,
            "rests": self.emitted.encode_remainders(),
        }

    def discard_round(self) -> Self:
        """Returns the position that plans the remaining examples from scratch."""
        return self._replace(before_round=self.emitted)


class _Format1Position(NamedTuple):
    """A position in format 1, which counts items. The last four fields are its keys.

    Attributes:
        element_index: The first element that was not fully emitted before the round.
        stop_index: One past the last element that is known to be needed.
        round: The index of the current round.
        chunk: The number of chunks of the first element that earlier rounds placed.
        placed: In hex, a bit for each later item, set if an earlier round placed it.
        rows_done: The number of emitted rows of the round.
    """

    element_index: int
    stop_index: int
    round: int
    chunk: int
    placed: str
    rows_done: int

    def is_done(self, element_indices: Array) -> Array:
        return element_indices < self.element_index

    def is_split(self, element_indices: Array) -> Array:
        return np.zeros(len(element_indices), bool)

    def to_state(self) -> dict[str, Any]:
        return dict(zip(self._fields[2:], self[2:]))

    def decode_placed_items(self) -> Array:
        later_items = self.chunk + _decode_bitmap(self.placed).nonzero()[0]
        return np.append(np.arange(self.chunk), later_items)


_Position = _BinPackPosition | _Format1Position


class BinPackOptions(NamedTuple):
    """The arguments of `BinPackIterDataset` that determine rounds and row order."""

    bin_count: int
    seed: int
    shuffle: bool
    group_by_feature: str | None
    keep_order: bool


class BinPackPlanner:
    """The `StreamPlanner` of bin packing. `name` and `settings` are persisted."""

    name = "bin_pack"

    def __init__(self, schema: Schema, options: BinPackOptions) -> None:
        self._options = options
        self._packed_names = schema.packed_names
        # An example that raised is excluded, so "error" plans as "drop" does.
        overlong = "drop" if schema.overlong == "error" else schema.overlong
        template = fingerprints.BIN_PACK_SETTINGS
        if options.keep_order or options.group_by_feature is not None:
            template += fingerprints.BIN_PACK_ORDER_SETTINGS
        option_text = template.format(overlong=overlong, **options._asdict())
        self.settings = fingerprints.format_schema(schema) + option_text

    def make_start_position(self, element_index: int) -> _BinPackPosition:
        return _BinPackPosition(element_index, element_index)

    def parse_position(
        self, element_index: int, stop_index: int, state: dict[str, Any]
    ) -> _Position:
        if "rows_done" in state:
            position = _Format1Position(element_index, stop_index, **state)
            if len(position.decode_placed_items()) or position.rows_done:
                return position
            return _BinPackPosition(element_index, element_index, position.round)
        before_round = _EmittedSet.from_text(
            state["done_before_round"], state["rests_before_round"]
        )
        emitted = _EmittedSet.from_text(state["done"], state["rests"])
        return _BinPackPosition(
            element_index, stop_index, state["round"], before_round, emitted
        )

    def adapt_position(self, position: _Position, saved_settings: str) -> _Position:
        if isinstance(position, _Format1Position):
            if saved_settings != self.settings:
                raise ValueError(
                    "A format 1 state identifies its emitted examples only under the "
                    f"options it was saved with ({saved_settings}), not these "
                    f"({self.settings}). Restore it with the saved options, read one "
                    "row, and save it again."
                )
            return position
        if saved_settings != self.settings:
            position = position.discard_round()
        for _, spans in (
            *position.before_round.remainders,
            *position.emitted.remainders,
        ):
            if spans.keys() != set(self._packed_names):
                raise ValueError(
                    "The state was saved inside an example with the non-meta features "
                    f"{list(spans)}, but length_struct has {self._packed_names}. "
                    "Restore it with the same non-meta features."
                )
        return position

    def plan_rows(
        self, block: Block, schema: Schema, position: _Position, is_final: bool
    ) -> "_PlannedRounds":
        if isinstance(position, _Format1Position):
            return self._plan_from_format_1(block, schema, position, is_final)
        pending = _PendingItems(block, schema, position)
        first_round = position.round_index
        rounds = list(self._plan_rounds(block, pending, first_round, is_final))
        if position.emitted == position.before_round or not rounds:
            return _PlannedRounds(pending, rounds, first_round, 0)
        is_unemitted = pending.compute_unemitted_mask()
        emitted_rows = [row for row in rounds[0] if not is_unemitted[row].any()]
        if sum(map(len, emitted_rows)) < np.count_nonzero(~is_unemitted):
            # The repeated round does not reproduce the emitted rows.
            return self.plan_rows(block, schema, position.discard_round(), is_final)
        rounds[0] = emitted_rows + [row for row in rounds[0] if is_unemitted[row].any()]
        return _PlannedRounds(pending, rounds, first_round, len(emitted_rows))

    def _plan_from_format_1(
        self, block: Block, schema: Schema, position: _Format1Position, is_final: bool
    ) -> "_PlannedRounds":
        start = self.make_start_position(position.element_index)
        pending = _PendingItems(block, schema, start)
        first_round, skip_count = position.round, position.rows_done
        placed = position.decode_placed_items()
        item_count = len(pending.element_indices)
        if placed.max(initial=-1) < item_count:
            unplaced = np.setdiff1d(np.arange(item_count), placed)
            rounds = list(
                self._plan_rounds(block, pending, first_round, is_final, unplaced)
            )
            if sum(map(len, rounds)) >= skip_count:
                return _PlannedRounds(pending, rounds, first_round, skip_count, placed)
        if is_final:
            raise ValueError(
                f"The state resumes at element {position.element_index:,}, but the "
                "parent ends before those rows. Restore it over the same data."
            )
        return _PlannedRounds(pending, [], first_round, 0)

    def _plan_rounds(
        self,
        block: Block,
        pending: "_PendingItems",
        first_round: int,
        is_final: bool,
        subset: Array | None = None,
    ) -> Iterator[ItemsByRow]:
        """Yields each round's rows in output order. `subset` selects item indices."""
        options, limits = self._options, pending.limits
        loads = pending.loads if subset is None else pending.loads[:, subset]
        if options.keep_order:
            yield from _pack_next_fit(loads, limits, is_final)
            return
        rounds = pack_in_rounds(loads, limits, options.bin_count, is_final=is_final)
        for round_index, rows in enumerate(rounds, first_round):
            if subset is not None:
                rows = [subset[row].tolist() for row in rows]
            if options.shuffle:
                order = make_permutation(len(rows), [options.seed, round_index])
                rows = [rows[i] for i in order.tolist()]
            if options.shuffle and options.group_by_feature is not None:
                order = pending.argsort_rows(block, rows, options.group_by_feature)
                rows = [rows[i] for i in order.tolist()]
            yield rows


class _PendingItems:
    """The items of a block that were unemitted before a round, in arrival order.

    An entry is a whole element or a remainder. Entries longer than a row are split into
    items, since any that had to be dropped or truncated already were.

    Attributes:
        loads: `[limits, items]`.
        limits: The capacities of a row.
        element_indices: `[items]`, the index in the parent of each item's element.
    """

    def __init__(self, block: Block, schema: Schema, start: _BinPackPosition) -> None:
        self._schema = schema
        self._start = start
        self._lengths = block.get_lengths(schema.names)
        relative_indices = block.element_indices - start.element_index
        is_started = start.before_round.is_started(relative_indices)
        # [entries]: the index in the block of each entry's element.
        self._block_indices = (~is_started).nonzero()[0]
        # [features, entries]: where each entry starts in its element, if not all at 0.
        self._entry_offsets: Array | None = None
        entry_lengths = [lengths[self._block_indices] for lengths in self._lengths]
        if start.before_round.remainders:
            entry_lengths = self._insert_remainders(block, entry_lengths)
        self._items = PackingItems.from_lengths(entry_lengths, schema, split=True)
        loads, self.limits = self._items.compute_loads(schema)
        self.loads = np.array(loads, np.int64)
        self.element_indices: Array = block.element_indices[self._block_indices]
        if self._items.element_indices is not None:
            self.element_indices = self.element_indices[self._items.element_indices]

    def make_plan(self, item_indices: Array, row_starts: Array) -> Plan:
        """Like `PackingItems.make_plan`, with the block's elements, not entries."""
        _, entries, extents = self._items.make_plan(item_indices, row_starts)
        elements = self._block_indices[entries]
        if self._entry_offsets is not None:
            offsets = self._entry_offsets[:, entries]
            extents = [
                Extent(extent.start + offset, extent.stop + offset, lengths[elements])
                for extent, offset, lengths in zip(extents, offsets, self._lengths)
            ]
        return Plan(row_starts, elements, extents)

    def make_position(
        self, round_index: int, was_unemitted: Array, is_unemitted: Array
    ) -> _BinPackPosition:
        """Returns the position for two `[items]` masks: before the round, and now."""
        stop_index = self._start.stop_index
        last_emitted = len(is_unemitted) - 1 - int(is_unemitted[::-1].argmin())
        if not is_unemitted[last_emitted]:
            stop_index = max(stop_index, self.element_indices.item(last_emitted) + 1)
        first_index = stop_index
        first_unemitted = int(was_unemitted.argmax())
        if was_unemitted[first_unemitted]:
            first_index = min(stop_index, self.element_indices.item(first_unemitted))
        before = self._make_emitted_set(was_unemitted, first_index, stop_index)
        emitted = self._make_emitted_set(is_unemitted, first_index, stop_index)
        return _BinPackPosition(first_index, stop_index, round_index, before, emitted)

    def compute_unemitted_mask(self) -> Array:
        """Returns the `[items]` mask of the items unemitted at the start position."""
        emitted = self._start.emitted
        relative_indices = self.element_indices - self._start.element_index
        is_unemitted = ~emitted.is_started(relative_indices)
        for element_index, spans in emitted.remainders:
            is_in_remainder = self.element_indices == element_index
            for name, extent in self._item_extents.items():
                start, stop = spans[name]
                is_in_remainder &= (start <= extent.start) & (extent.stop <= stop)
            is_unemitted |= is_in_remainder
        return is_unemitted

    def argsort_rows(self, block: Block, rows: ItemsByRow, name: str) -> Array:
        """Stably sorts by the mean distinct nonzero value of a feature, like Grain."""
        plan = self.make_plan(*flatten_rows(rows))
        columns = block.take(plan.element_indices).columns
        pieces = slice_pieces(columns, plan.extents, self._schema)[name]
        values = read_column(pieces).gather_values(self._schema.specs[name])
        row_offsets = compute_offsets(pieces.lengths)[plan.row_starts]
        means = []
        for start, stop in itertools.pairwise(row_offsets.tolist()):
            distinct = np.unique(values[start:stop].tolist())
            means.append(distinct.sum() / max(np.count_nonzero(distinct), 1))
        return np.argsort(means, kind="stable")

    @locked_cached_property
    def _item_extents(self) -> dict[str, Extent]:
        """The extent of every item, per packed feature."""
        items = np.arange(len(self.element_indices))
        extents = self.make_plan(items, np.array([0, len(items)])).extents
        return {self._schema.names[i]: extents[i] for i in self._schema.packed_indices}

    def _insert_remainders(self, block: Block, old_lengths: list[Array]) -> list[Array]:
        """Adds an entry per remainder, and returns the new lengths per feature."""
        remainders = self._start.before_round.remainders
        schema, parent_indices = self._schema, block.element_indices
        entries = self._block_indices.tolist()
        lengths = np.pad(old_lengths, ((0, 0), (0, len(remainders))))
        offsets = np.zeros(lengths.shape, np.int64)
        for element_index, spans in remainders:
            index = int(parent_indices.searchsorted(element_index))
            if index == len(parent_indices) or parent_indices[index] != element_index:
                continue
            for feature_index, name in enumerate(schema.names):
                length = self._lengths[feature_index][index]
                is_packed = feature_index in schema.packed_indices
                span = spans[name] if is_packed else (0, length)
                # Data that was changed on purpose may be shorter than when saved.
                start, stop = np.minimum(span, length)
                offsets[feature_index, len(entries)] = start
                lengths[feature_index, len(entries)] = stop - start
            if lengths[schema.packed_indices, len(entries)].any():
                entries.append(index)
        order = np.argsort(entries, kind="stable")
        self._block_indices = np.array(entries, np.int64)[order]
        self._entry_offsets = offsets[:, order]
        return list(lengths[:, order])

    def _make_emitted_set(
        self, is_unemitted: Array, first_index: int, stop_index: int
    ) -> _EmittedSet:
        """Encodes an `[items]` mask for the elements in `[first_index, stop_index)`."""
        item_count = self.element_indices.searchsorted(stop_index)
        bits = self.element_indices[:item_count] - first_index
        unemitted = is_unemitted[:item_count].nonzero()[0]
        unemitted_bits = bits[unemitted]
        is_started = np.ones(stop_index - first_index, bool)
        is_started[unemitted_bits] = False
        remainders: Sequence[_Remainder] = ()
        if self._items.element_indices is not None or self._entry_offsets is not None:
            # A split element can be started and still have unemitted items.
            is_started[bits[(bits >= 0) & ~is_unemitted[:item_count]]] = True
            for element_index, _ in self._start.before_round.remainders:
                if element_index >= first_index:
                    is_started[element_index - first_index] = True
            remainders = self._make_remainders(unemitted[is_started[unemitted_bits]])
        return _EmittedSet(np.packbits(is_started).tobytes().hex(), remainders)

    def _make_remainders(self, items: Array) -> tuple[_Remainder, ...]:
        """Merges each run of contiguous `items` of an element into one remainder."""
        if not len(items):
            return ()
        previous, following = items[:-1], items[1:]
        is_boundary = self.element_indices[previous] != self.element_indices[following]
        for extent in self._item_extents.values():
            is_boundary |= extent.stop[previous] != extent.start[following]
        first_items = [items.item(0), *following[is_boundary].tolist()]
        last_items = [*previous[is_boundary].tolist(), items.item(-1)]
        remainders = []
        for first, last in zip(first_items, last_items):
            spans = {
                name: [extent.start.item(first), extent.stop.item(last)]
                for name, extent in self._item_extents.items()
            }
            remainders.append(_Remainder(self.element_indices.item(first), spans))
        return tuple(remainders)


class _PlannedRounds:
    """`PlannedRows` for the rows of `rounds`, without the first `skip_count`."""

    def __init__(
        self,
        pending: _PendingItems,
        rounds: list[ItemsByRow],
        first_round: int,
        skip_count: int,
        previously_placed: Array | None = None,
    ) -> None:
        self._pending = pending
        self._first_round = first_round
        self._skip_count = skip_count
        self._round_starts = list(itertools.accumulate(map(len, rounds), initial=0))
        rows = list(itertools.chain.from_iterable(rounds))
        self._item_indices, self._row_starts = flatten_rows(rows)
        self.row_count = len(rows) - skip_count
        # The row index of each item. An unplaced item has one past the last row.
        self._item_rows = np.full(len(pending.element_indices), len(rows))
        item_counts = np.diff(self._row_starts)
        self._item_rows[self._item_indices] = np.arange(len(rows)).repeat(item_counts)
        if previously_placed is not None:
            self._item_rows[previously_placed] = -1

    def get_plan(self, first_row: int, stop_row: int) -> Plan:
        skip_count = self._skip_count
        row_starts = self._row_starts[
            skip_count + first_row : skip_count + stop_row + 1
        ]
        start, stop = row_starts.item(0), row_starts.item(-1)
        item_indices = self._item_indices[start:stop]
        return self._pending.make_plan(item_indices, row_starts - start)

    def get_position(self, emitted_row_count: int) -> _BinPackPosition:
        next_row = self._skip_count + emitted_row_count
        round_offset = bisect.bisect_right(self._round_starts, next_row) - 1
        return self._pending.make_position(
            self._first_round + round_offset,
            was_unemitted=self._item_rows >= self._round_starts[round_offset],
            is_unemitted=self._item_rows >= next_row,
        )


def _pack_next_fit(
    loads: Array, limits: RowLimits, is_final: bool
) -> Iterator[ItemsByRow]:
    """Yields rounds of one row, which takes items until the next one does not fit."""
    item_count = loads.shape[1]
    totals = loads.cumsum(axis=1)
    max_totals = totals - loads + np.array(limits.capacities)[:, None]
    overflows = [t.searchsorted(n, "right") for t, n in zip(totals, max_totals)]
    # For a row that starts at each item, the first item that does not fit.
    stops = np.min(overflows, axis=0).tolist()
    start = 0
    while start < item_count and (is_final or stops[start] < item_count):
        yield [list(range(start, stops[start]))]
        start = stops[start]


def _decode_bitmap(bitmap: str) -> Array:
    return np.unpackbits(np.frombuffer(bytes.fromhex(bitmap), np.uint8)).view(bool)

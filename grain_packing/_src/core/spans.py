"""Copies spans of flat buffers into one array. Most packing time is spent here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.plan import compute_offsets, expand_ranges

# Up to this many spans, a slice for each is faster than array operations.
_SPAN_COUNT_THRESHOLD = 24
# The setup of windows takes as long as this many slices, or as many indexed entries.
_WINDOW_SETUP_SPANS = 128
_WINDOW_SETUP_ENTRIES = 2**13
# More windows need more indices, and fewer make the two at a span's edges larger.
_WINDOWS_PER_SPAN = 6
_MAX_WINDOW_BYTES = 256
# Above this mean size, scattered spans are faster as slices: one long copy waits less
# for memory than several short ones.
_MAX_SCATTERED_SPAN_SIZE = 64
# 700 live memoryviews would trigger the garbage collector repeatedly.
_JOIN_CHUNK_SIZE = 400


class Spans(NamedTuple):
    """Span i is `buffers[buffer[i]][start[i]:][:size[i]]`. See `Ragged`."""

    buffer: Array | None
    start: Array
    size: Array

    def take(self, indices: Array | slice) -> "Spans":
        buffer = None if self.buffer is None else self.buffer[indices]
        return Spans(buffer, self.start[indices], self.size[indices])

    def merge_adjacent(self) -> "Spans":
        """Merges each span that starts where the previous one stops into that one."""
        return self.merge_runs(None)[1]

    def merge_runs(self, output_offsets: Array | None) -> tuple[Array | slice, "Spans"]:
        """Merges the spans that are adjacent both here and at `output_offsets`.

        Returns:
            The index of the first span of each run, and one span for each run.
        """
        has_gap = self.start[1:] != self.start[:-1] + self.size[:-1]
        if self.buffer is not None:
            has_gap |= self.buffer[1:] != self.buffer[:-1]
        if output_offsets is not None:
            has_gap |= output_offsets[1:] != output_offsets[:-1] + self.size[:-1]
        if has_gap.all():
            return slice(None), self
        first_indices = np.append(True, has_gap).nonzero()[0]
        run_sizes = np.add.reduceat(self.size, first_indices)
        return first_indices, self.take(first_indices)._replace(size=run_sizes)

    def get_slices(self, buffers: Sequence[Any]) -> list[Any]:
        starts, stops = self.start.tolist(), (self.start + self.size).tolist()
        if self.buffer is None:
            buffer = buffers[0]
            return [buffer[start:stop] for start, stop in zip(starts, stops)]
        locations = zip(self.buffer.tolist(), starts, stops)
        return [buffers[index][start:stop] for index, start, stop in locations]


class OutputLayout(NamedTuple):
    """The ascending offset of each span in an output of `entry_count` entries."""

    offsets: Array
    entry_count: int

    @classmethod
    def from_sizes(cls, sizes: Array) -> "OutputLayout":
        offsets = compute_offsets(sizes)
        return cls(offsets[:-1], offsets.item(-1))

    def take(self, indices: Array | slice) -> "OutputLayout":
        return OutputLayout(self.offsets[indices], self.entry_count)


def gather_spans(
    buffers: Sequence[Array],
    spans: Spans,
    spec: FeatureSpec,
    layout: OutputLayout | None = None,
) -> Array:
    """Returns a new array of `spec`, with `spans` at `layout`, or concatenated.

    The entries between the spans of a `layout` are undefined.
    """
    dtype = spec.storage_dtype
    if np.count_nonzero(spans.size) < len(spans.size):
        # The buffer of an empty span may have any dtype and shape.
        is_nonempty = spans.size > 0
        spans = spans.take(is_nonempty)
        layout = layout.take(is_nonempty) if layout else None
    if not len(spans.size):
        return np.empty((layout.entry_count if layout else 0, *spec.shape), dtype)
    if len(spans.size) > _SPAN_COUNT_THRESHOLD:
        indices, spans = spans.merge_runs(layout.offsets if layout else None)
        layout = layout.take(indices) if layout else None
    if width := _choose_window_width(buffers, spans):
        layout = layout or OutputLayout.from_sizes(spans.size)
        output = _gather_by_windows(buffers[0], spans, layout, width)
        return _cast_entries(output, dtype)
    if layout is None:
        return _concatenate_spans(buffers, spans, spec)
    if len(spans.size) > _SPAN_COUNT_THRESHOLD:
        # Concatenating first is faster, since there are usually far fewer gaps.
        buffers = [_concatenate_spans(buffers, spans, spec)]
        spans = Spans(None, compute_offsets(spans.size)[:-1], spans.size)
        indices, spans = spans.merge_runs(layout.offsets)
        layout = layout.take(indices)
    output = np.empty((layout.entry_count, *spec.shape), dtype)
    for offset, values in zip(layout.offsets.tolist(), spans.get_slices(buffers)):
        output[offset : offset + len(values)] = values
    return output


def _concatenate_spans(
    buffers: Sequence[Array], spans: Spans, spec: FeatureSpec
) -> Array:
    has_many_spans = len(spans.size) > 2 * _SPAN_COUNT_THRESHOLD * len(buffers)
    if not (has_many_spans and _can_view_as_bytes(buffers)):
        slices = spans.get_slices(buffers)
        return np.concatenate(slices, dtype=spec.storage_dtype, casting="unsafe")
    # Memoryviews take half the time that NumPy needs to slice and concatenate.
    dtype, entry_bytes = buffers[0].dtype, buffers[0][:1].nbytes
    views = [buffer.reshape(-1).view(np.uint8).data for buffer in buffers]
    byte_spans = Spans(
        spans.buffer, spans.start * entry_bytes, spans.size * entry_bytes
    )
    values = np.empty((spans.size.sum(), *spec.shape), spec.storage_dtype)
    scalars = values.reshape(-1)
    offset = 0
    for first_span in range(0, len(spans.size), _JOIN_CHUNK_SIZE):
        chunk = byte_spans.take(slice(first_span, first_span + _JOIN_CHUNK_SIZE))
        joined = np.frombuffer(b"".join(chunk.get_slices(views)), dtype)
        scalars[offset : offset + len(joined)] = joined
        offset += len(joined)
    return values


def _can_view_as_bytes(buffers: Sequence[Array]) -> bool:
    spec = FeatureSpec.from_array(buffers[0])
    return not buffers[0].dtype.hasobject and all(
        flat.size and flat.flags.c_contiguous and FeatureSpec.from_array(flat) == spec
        for flat in buffers
    )


def _choose_window_width(buffers: Sequence[Array], spans: Spans) -> int | None:
    """Returns the entries per window, or None if a slice per span is faster."""
    span_count = len(spans.size)
    if span_count <= _SPAN_COUNT_THRESHOLD or spans.buffer is not None:
        return None
    if not _can_view_as_bytes(buffers):
        return None
    entry_count = int(spans.size.sum())
    if entry_count <= _WINDOW_SETUP_ENTRIES:
        return 1
    is_scattered = np.ptp(spans.start) > 2 * entry_count
    is_long = entry_count > _MAX_SCATTERED_SPAN_SIZE * span_count
    if span_count <= _WINDOW_SETUP_SPANS or (is_scattered and is_long):
        return None
    width = entry_count // (span_count * _WINDOWS_PER_SPAN)
    return max(1, min(width, _MAX_WINDOW_BYTES // buffers[0][:1].nbytes))


def _gather_by_windows(
    buffer: Array, spans: Spans, layout: OutputLayout, width: int
) -> Array:
    """Copies `width` entries per index, straight to their offsets in the output.

        output         a a a a a a a a a a . b b b b b b b c c      width = 4
        aligned        [-----] [-----] x x x x [-----] x x x x
        edges          [-----]     [-----]   [-----]
                                                   [-----]
        single entries                                     - -

    An aligned window that is not within one span gets arbitrary entries, and the edges
    then overwrite them. No entry outside the spans is read.
    """
    entry_shape, dtype = buffer.shape[1:], buffer.dtype
    if width == 1:
        # A later cast could overflow on uninitialized entries.
        output = np.zeros((layout.entry_count, *entry_shape), dtype)
        _copy_entries(buffer, spans, layout.offsets, output)
        return output
    is_long = spans.size >= width
    long_spans, offsets = spans.take(is_long), layout.offsets[is_long]
    last_starts = long_spans.start + long_spans.size - width

    # The array that this read allocates is the output, which saves a second copy.
    starts = np.arange(0, layout.entry_count, width)
    first_windows = np.append(-(-offsets // width), len(starts))
    leading_count, first_windows[0] = first_windows[0], 0
    counts = first_windows[1:] - first_windows[:-1]
    starts += (long_spans.start - offsets).repeat(counts)
    starts[:leading_count] = long_spans.start[0]
    np.minimum(starts, last_starts.repeat(counts), out=starts)
    sources = _view_as_windows(buffer, width)
    output = sources[starts].view(dtype).reshape(-1, *entry_shape)[: layout.entry_count]

    targets = _view_as_windows(output, width)
    targets[offsets] = sources[long_spans.start]
    targets[offsets + long_spans.size - width] = sources[last_starts]
    if len(offsets) < len(is_long):
        is_short = ~is_long
        _copy_entries(buffer, spans.take(is_short), layout.offsets[is_short], output)
    return output


def _copy_entries(buffer: Array, spans: Spans, offsets: Array, output: Array) -> None:
    indices, _ = expand_ranges(spans.start, spans.size)
    entries = _view_as_windows(buffer, 1)[indices]
    indices += (offsets - spans.start).repeat(spans.size)
    _view_as_windows(output, 1)[indices] = entries


def _view_as_windows(array: Array, width: int) -> Array:
    """Returns a 1-D view whose item i is the bytes of `array[i : i + width]`."""
    entry_bytes = array[:1].nbytes
    shape, dtype = len(array) - width + 1, f"V{width * entry_bytes}"
    return np.ndarray(shape, dtype, array, strides=(entry_bytes,))


def _cast_entries(array: Array, dtype: np.dtype[Any]) -> Array:
    # A cast from unsigned to signed, as of uint32 tokens to int32, changes no bit.
    if array.dtype.kind == "u" and array.dtype.str.replace("u", "i") == dtype.str:
        return array.view(dtype)
    return array.astype(dtype, copy=False)

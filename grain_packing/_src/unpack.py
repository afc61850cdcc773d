"""Maps the outputs of packed rows back to their examples."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from grain_packing._src.core import arguments
from grain_packing._src.core.feature_spec import Array, FeatureSpec
from grain_packing._src.core.schema import EXAMPLE_IDS, EXAMPLE_OFFSETS, SEGMENT_IDS
from grain_packing._src.core.spans import Spans

# The output key used when the outputs are a single array instead of a dict.
_ARRAY_KEY = object()
_EXHAUSTED = object()


class _Pieces(NamedTuple):
    """Runs of consecutive tokens of one example. Each field has one entry per piece."""

    example_ids: Array
    offsets: Array  # Of the first token, within its example.
    sizes: Array
    starts: Array  # Of the first token, within the flattened batch.


def unpack(
    batches: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    outputs: Any,
    *,
    feature: str | None = None,
    per_segment: bool = False,
    like: Any = None,
) -> Any:
    """Returns a dict from example ID to that example's outputs, sorted by ID.

    The pieces of a split example are concatenated, and may arrive in any order. A
    duplicate piece, or a gap before a piece, raises `ValueError`.

    >>> batch = {"x_example_ids": [[7, 7, 4, -1]], "x_example_offsets": [[0, 1, 0, 0]]}
    >>> unpack(batch, np.array([[10, 11, 12, 0]]))
    {4: array([12]), 7: array([10, 11])}

    Args:
        batches: One batch or an iterable, from `pack` or a packer with `example_id`.
        outputs: For each batch, a `[B, L, ...]` array or a dict of such arrays. With
            a single batch, the results of unsplit examples are views of `outputs`.
        feature: The packed feature that `outputs` aligns with, if there are several.
        per_segment: Whether `outputs` is `[B, M, ...]`, as from `segment_sum`. Each
            example then has one value, and must not have been split.
        like: The `[N, T]` mask that was passed to `pack`. The result is then a
            zero-padded `[N, T, ...]` array, or `[N, ...]` with `per_segment`.
    """
    per_segment = arguments.check_flag("per_segment", per_segment)
    is_single = isinstance(batches, Mapping)
    pairs: Any = [(batches, outputs)] if is_single else _zip_batches(batches, outputs)
    pieces_by_batch: list[_Pieces] = []
    piece_values: dict[Any, list[Array]] = {}
    specs: dict[Any, FeatureSpec] = {}
    for batch_index, (batch, output) in enumerate(pairs):
        name = _resolve_feature(batch, feature)
        ids = np.asarray(batch[name + EXAMPLE_IDS])
        offsets = np.asarray(batch[name + EXAMPLE_OFFSETS])
        pieces = _find_pieces(ids, offsets)
        pieces_by_batch.append(pieces)
        arrays = output if isinstance(output, Mapping) else {_ARRAY_KEY: output}
        if batch_index and arrays.keys() != specs.keys():
            raise ValueError(
                f"outputs is {_format_keys(arrays)} for batch {batch_index:,}, but "
                f"{_format_keys(specs)} for batch 0. Use one structure for all batches."
            )
        for key, array_like in arrays.items():
            # Copy, because the caller may reuse the array for the next batch.
            array = np.asarray(array_like) if is_single else np.array(array_like)
            if per_segment:
                segment_ids = np.asarray(batch[name + SEGMENT_IDS])
                values = _gather_segments(array, segment_ids, pieces, batch_index)
            else:
                values = _slice_tokens(array, ids.shape, pieces, batch_index)
            piece_values.setdefault(key, []).extend(values)
            specs[key] = FeatureSpec(array.dtype, array.shape[ids.ndim :])
    if not pieces_by_batch:
        return {}
    pieces = _Pieces(*map(np.concatenate, zip(*pieces_by_batch)))
    example_ids, columns = _join_pieces(pieces, piece_values, per_segment)
    if like is not None:
        mask = _validate_mask(like, pieces)
        dense = {k: _pad_column(columns[k], mask, specs[k], per_segment) for k in specs}
        return dense.get(_ARRAY_KEY, dense)
    if _ARRAY_KEY in columns:
        return dict(zip(example_ids, columns[_ARRAY_KEY]))
    results = (dict(zip(columns, entries)) for entries in zip(*columns.values()))
    return dict(zip(example_ids, results))


def _zip_batches(batches: Any, outputs: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(outputs, Mapping):
        raise ValueError(
            "batches is an iterable, but outputs is a single dict. Pass an iterable "
            "with the outputs of each batch."
        )
    pairs = itertools.zip_longest(batches, outputs, fillvalue=_EXHAUSTED)
    for batch_index, (batch, output) in enumerate(pairs):
        if batch is _EXHAUSTED or output is _EXHAUSTED:
            shorter = "batches" if batch is _EXHAUSTED else "outputs"
            raise ValueError(
                f"batches and outputs must have equal lengths, but {shorter} ends "
                f"after {batch_index:,} entries. Pass the outputs of each batch, and "
                "do not share one iterator between both."
            )
        yield batch, output


def _format_keys(keys: Iterable[Any]) -> str:
    return "an array" if _ARRAY_KEY in keys else f"a dict with keys {list(keys)}"


def _resolve_feature(batch: Any, feature: str | None) -> str:
    keys = list(batch) if isinstance(batch, Mapping) else []
    names = [key.removesuffix(EXAMPLE_IDS) for key in keys if key.endswith(EXAMPLE_IDS)]
    names = [name for name in names if name + EXAMPLE_OFFSETS in batch]
    if not names:
        raise ValueError(
            f"batches must have keys ending in {EXAMPLE_IDS} and {EXAMPLE_OFFSETS}, "
            f"got {keys}. Create them with `pack`, or pass example_id to the packer."
        )
    if feature is None and len(names) > 1:
        raise ValueError(
            f"feature is None, but the batch has the packed features {names}. Pass "
            "feature= with the one that outputs is aligned with."
        )
    name = names[0] if feature is None else feature
    arguments.check_subset("feature", [name], "the packed features", names)
    return name


def _find_pieces(ids: Array, offsets: Array) -> _Pieces:
    """Returns the pieces, given each token's example ID and offset, both `[B, L]`."""
    row_length = ids.shape[-1]
    ids, offsets = ids.ravel(), offsets.ravel()
    is_start = np.empty(len(ids), bool)
    np.not_equal(ids[1:], ids[:-1], out=is_start[1:])
    is_start[::row_length] = True
    pieces = _build_pieces(ids, offsets, is_start)
    last_offsets = offsets[pieces.starts + pieces.sizes - 1]
    if np.array_equal(last_offsets, pieces.offsets + pieces.sizes - 1):
        return pieces
    # Slow path: two pieces of one example are adjacent, so compare all offsets.
    is_start[1:] |= offsets[1:] != offsets[:-1] + 1
    return _build_pieces(ids, offsets, is_start)


def _build_pieces(ids: Array, offsets: Array, is_start: Array) -> _Pieces:
    """Returns the non-padding runs that `is_start` marks. All arrays are `[B * L]`."""
    starts = is_start.nonzero()[0]
    sizes = np.diff(starts, append=len(ids))
    is_real = ids[starts] >= 0
    starts, sizes = starts[is_real], sizes[is_real]
    return _Pieces(ids[starts], offsets[starts].astype(np.int64), sizes, starts)


def _slice_tokens(
    output: Array, batch_shape: tuple[int, ...], pieces: _Pieces, batch_index: int
) -> list[Array]:
    """Returns the slice of `output`, `[B, L, ...]`, for each piece."""
    if output.shape[: len(batch_shape)] != batch_shape:
        raise ValueError(
            f"outputs has shape {output.shape} for batch {batch_index:,}, but must "
            f"start with {batch_shape}. Pass an output for every token, padding "
            "included, or per_segment=True."
        )
    flat = output.reshape(math.prod(batch_shape), *output.shape[len(batch_shape) :])
    return Spans(None, pieces.starts, pieces.sizes).get_slices([flat])


def _gather_segments(
    output: Array, segment_ids: Array, pieces: _Pieces, batch_index: int
) -> list[Array]:
    """Returns each piece's entry of `output`, `[B, M, ...]`. The IDs are `[B, L]`."""
    *row_indices, column_indices = np.unravel_index(pieces.starts, segment_ids.shape)
    segment_indices = segment_ids[*row_indices, column_indices] - 1
    needed = (*segment_ids.shape[:-1], segment_indices.max(initial=0).item() + 1)
    shape = output.shape[: segment_ids.ndim]
    if len(shape) < len(needed) or shape[:-1] != needed[:-1] or shape[-1] < needed[-1]:
        raise ValueError(
            f"outputs has shape {output.shape} for batch {batch_index:,}, but its rows "
            f"and segments require at least {needed}. Increase max_segments."
        )
    return list(output[*row_indices, segment_indices])


def _join_pieces(
    pieces: _Pieces, piece_values: dict[Any, list[Array]], per_segment: bool
) -> tuple[list[int], dict[Any, list[Array]]]:
    """Returns the sorted example IDs and, per output key, each example's value."""
    order = np.lexsort((pieces.offsets, pieces.example_ids))
    pieces = _Pieces(*(field[order] for field in pieces))
    is_first = np.diff(pieces.example_ids, prepend=-1) != 0
    _check_contiguous(pieces, is_first)
    if per_segment and not is_first.all():
        raise ValueError(
            "per_segment=True requires one segment per example, but example "
            f"{pieces.example_ids[is_first.argmin()]:,} was split into several "
            "segments. Pack examples whole, or unpack per-token outputs."
        )
    first_indices = is_first.nonzero()[0]
    piece_counts = np.diff(first_indices, append=len(order))
    columns = {}
    for key, values in piece_values.items():
        column = list(map(values.__getitem__, order[first_indices].tolist()))
        for example_index in (piece_counts > 1).nonzero()[0].tolist():
            first = first_indices[example_index]
            piece_indices = order[first : first + piece_counts[example_index]]
            column[example_index] = np.concatenate([values[i] for i in piece_indices])
        columns[key] = column
    return pieces.example_ids[first_indices].tolist(), columns


def _check_contiguous(pieces: _Pieces, is_first: Array) -> None:
    """Rejects an overlap or a gap in `pieces`, sorted by example ID and offset."""
    expected = np.where(is_first, 0, np.roll(pieces.offsets + pieces.sizes, 1))
    for index in (pieces.offsets != expected).nonzero()[0]:
        example_id, offset = pieces.example_ids[index], pieces.offsets[index]
        if offset < expected[index]:
            raise ValueError(
                f"Example {example_id:,} has the token at offset {offset:,} twice. "
                "Use a unique ID per example, and pass each batch of one epoch once."
            )
        raise ValueError(
            f"Example {example_id:,} lacks the tokens from offset {expected[index]:,} "
            f"to {offset - 1:,}. Pass all batches that contain a piece of it."
        )


def _validate_mask(like: Any, pieces: _Pieces) -> Array:
    mask = np.asarray(like).astype(bool, copy=False)
    if mask.ndim != 2 or pieces.example_ids.max(initial=-1) >= len(mask):
        raise ValueError(
            f"like has shape {mask.shape}, but must be [N, T], with a row for each "
            f"example ID up to {pieces.example_ids.max(initial=0):,}. Use the mask "
            "that was passed to `pack`."
        )
    lengths = np.bincount(pieces.example_ids, pieces.sizes, len(mask)).astype(np.int64)
    mask_lengths = np.count_nonzero(mask, axis=1)
    for example_id in (lengths != mask_lengths).nonzero()[0]:
        raise ValueError(
            f"Example {example_id:,} has {lengths[example_id]:,} tokens in batches, "
            f"but like marks {mask_lengths[example_id]:,}. Use the mask that was "
            "passed to `pack`, without the tokens that overlong truncated or dropped."
        )
    return mask


def _pad_column(
    values: list[Array], mask: Array, spec: FeatureSpec, per_segment: bool
) -> Array:
    is_real = mask.any(axis=1) if per_segment else mask
    padded = np.zeros((*is_real.shape, *spec.shape), spec.dtype)
    if values:
        padded[is_real] = np.stack(values) if per_segment else np.concatenate(values)
    return padded

"""Splits a long text into overlapping windows, and merges their outputs again.

tokens     0 1 2 3 4 5 6 7 8      length=4, overlap=2, owner="first"
window 0   # # # #
window 1       . . # #            # is owned by the window
window 2           . . # #        . is context only
window 3               . . #
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, NoReturn

import grain
import numpy as np

from grain_packing._src.core import arguments
from grain_packing._src.core.feature_spec import (
    IGNORED_LABEL,
    LABELS,
    Array,
    FeatureSpec,
    Filler,
    make_length_mismatch_error,
    to_signed_dtype,
)
from grain_packing._src.transforms import access

# One item of `prefix` or `suffix`: a token ID, or the name of a feature.
_AffixPart = access.Constant | str

_EMPTY_AFFIX: Sequence[Array] = ()
_SINGLE_WINDOW_STARTS = range(1)
_ORDER_REMEDY = "Pass whole texts with windows in order, or pass text_ids."


class SlidingWindows(grain.experimental.FlatMapTransform):
    """Splits one feature of an element into windows. Use `iter_dataset.apply(...)`.

    Each window gets `{feature}_window_index`, `{feature}_window_start` (its offset in
    the source) and `{feature}_owned`, a mask in which each source token is true in
    exactly one window. Other features are repeated in each window.

    >>> windows = SlidingWindows("x", length=4, overlap=2)
    >>> for window in windows.flat_map({"x": [0, 1, 2, 3, 4, 5, 6]}):
    ...     print(window["x"], window["x_owned"].astype(int), window["x_window_start"])
    [0 1 2 3] [1 1 1 1] 0
    [2 3 4 5] [0 0 1 1] 2
    [4 5 6] [0 0 1] 4

    Args:
        feature: The name of the feature to split into windows.
        length: The maximum number of tokens per window, including prefix and suffix.
        overlap: The number of tokens that a window shares with the previous one.
        prefix: Token IDs and feature names to prepend to each window.
        suffix: Token IDs and feature names to append to each window.
        aligned_features: Features that are sliced along with `feature`. At prefix,
            suffix and padding positions they hold 0 (-100 for `labels`), or the
            value that a mapping specifies.
        owner: "first" assigns a token to the first window that contains it. "center"
            halves each overlap, and assigns an odd token to the earlier window.
        pad_value: If set, windows are padded to `length` and get
            `{feature}_attention_mask`. Features named in `prefix` and `suffix` are
            then dropped, because their variable lengths cannot be batched.
    """

    def __init__(
        self,
        feature: str,
        *,
        length: int,
        overlap: int = 0,
        prefix: Sequence[int | str] = (),
        suffix: Sequence[int | str] = (),
        aligned_features: Collection[str] | Mapping[str, Any] = (),
        owner: Literal["first", "center"] = "first",
        pad_value: int | None = None,
    ) -> None:
        self._feature = feature
        self._length = arguments.check_integer("length", length)
        self._overlap = overlap = arguments.check_integer("overlap", overlap, minimum=0)
        arguments.check_choice("owner", owner, ("first", "center"))
        # Leading tokens of a window's body that the previous window owns.
        self._context_length = overlap if owner == "first" else (overlap + 1) // 2
        self._prefix = _parse_affix("prefix", prefix)
        self._suffix = _parse_affix("suffix", suffix)
        parts = self._prefix + self._suffix
        self._affix_features = [*dict.fromkeys(p for p in parts if isinstance(p, str))]
        self._padding = (
            None if pad_value is None else access.Constant("pad_value", pad_value)
        )
        fills = {LABELS: IGNORED_LABEL}
        if isinstance(aligned_features, Mapping):
            fills = dict(aligned_features)
        self._needs_signed_labels = not isinstance(aligned_features, Mapping)
        self._aligned = {
            name: access.Constant(f"aligned_features[{name!r}]", fills.get(name, 0))
            for name in arguments.check_names("aligned_features", aligned_features)
        }
        self._added_keys = [
            f"{feature}_{name}" for name in ("window_index", "window_start", "owned")
        ]
        if pad_value is not None:
            self._added_keys.append(f"{feature}_attention_mask")
        arguments.check_distinct(
            "feature, aligned_features, prefix and suffix",
            [feature, *self._aligned, *self._affix_features, *self._added_keys],
        )
        self._check_affix_length(sum(not isinstance(part, str) for part in parts))

    @property
    def max_fan_out(self) -> int:
        return _UnboundedFanOut(2**32)

    def flat_map(self, element: Mapping[str, Any]) -> list[dict[str, Any]]:
        return self._make_windows(element, keep_affixes=self._padding is None)

    def map_batch(self, batch: Any) -> Any:
        """Windows `batch`, a mapping of columns or an Arrow table.

        Use it with `datasets.Dataset.map(..., batched=True)`. Other columns are
        repeated for each window, so none has to be removed.

        Args:
            batch: The columns, each with one entry per text.
        """
        input_keys = [self._feature, *self._aligned, *self._affix_features]
        is_arrow = hasattr(batch, "column_names")
        column_names = dict.fromkeys(batch.column_names if is_arrow else batch)
        access.check_names_unused(column_names, self._added_keys)
        arguments.check_subset(
            "SlidingWindows", input_keys, "the columns", column_names
        )
        inputs = {key: batch[key] for key in input_keys}
        texts = [
            self._make_windows(dict(zip(inputs, values)), keep_affixes=True)
            for values in zip(*inputs.values(), strict=True)
        ]
        outputs = {
            key: [window[key] for windows in texts for window in windows]
            for key in (self._feature, *self._aligned, *self._added_keys)
        }
        text_indices = np.arange(len(texts)).repeat(list(map(len, texts)))
        if is_arrow:
            return _set_arrow_columns(batch.take(text_indices), outputs)
        repeated = {
            name: [batch[name][index] for index in text_indices.tolist()]
            for name in column_names
            if name not in outputs
        }
        if not hasattr(batch, "keys_to_format"):
            return {**column_names, **repeated, **outputs}
        # `remove_columns` acts on this lazy batch, which is then merged with `outputs`.
        batch.update(repeated)
        return outputs

    def _make_windows(
        self, element: Mapping[str, Any], keep_affixes: bool
    ) -> list[dict[str, Any]]:
        tokens = access.get_array(element, self._feature)
        access.check_names_unused(element, self._added_keys)
        token_count, length = len(tokens), self._length
        prefix = suffix = _EMPTY_AFFIX
        prefix_length = suffix_length = 0
        if self._prefix or self._suffix:
            prefix = [self._resolve_part(p, element, tokens) for p in self._prefix]
            suffix = [self._resolve_part(p, element, tokens) for p in self._suffix]
            prefix_length, suffix_length = sum(map(len, prefix)), sum(map(len, suffix))
        capacity = length - prefix_length - suffix_length
        if token_count > capacity:
            self._check_affix_length(prefix_length + suffix_length)
            starts = range(0, token_count - self._overlap, capacity - self._overlap)
        else:
            starts = _SINGLE_WINDOW_STARTS
        template = dict(element)
        if not keep_affixes:
            for name in self._affix_features:
                del template[name]
        aligned = []
        for name, fill in self._aligned.items():
            values = access.get_array(element, name)
            if len(values) != token_count:
                raise make_length_mismatch_error(
                    len(values), self._feature, token_count
                ).with_context(name)
            if values.shape == (0,):
                values = _make_empty_array(fill.value, element[name], values.dtype)
            if name == LABELS and self._needs_signed_labels:
                values = values.astype(to_signed_dtype(values.dtype), copy=False)
            aligned.append((name, values, fill.repeat_like(values, length)))
        padding = self._padding.repeat_like(tokens, length) if self._padding else None

        index_key, start_key, owned_key = self._added_keys[:3]
        windows = []
        for index, start in enumerate(starts):
            stop = start + capacity
            body = tokens[start:stop]
            unpadded_length = prefix_length + len(body) + suffix_length
            window_length = unpadded_length if padding is None else length
            window = template.copy()
            if padding is not None:
                parts = (*prefix, body, *suffix, padding[unpadded_length:])
                window[self._feature] = np.concatenate(parts)
                window[self._added_keys[3]] = attention_mask = np.zeros(length, bool)
                attention_mask[:unpadded_length] = True
            elif prefix or suffix:
                window[self._feature] = np.concatenate((*prefix, body, *suffix))
            else:
                window[self._feature] = body.copy()
            for name, values, fill_values in aligned:
                head = fill_values[:prefix_length]
                tail = fill_values[prefix_length + len(body) : window_length]
                window[name] = np.concatenate((head, values[start:stop], tail))
                if values.shape == (0,) and window_length:
                    window[name] = window[name].view(Filler)
            window[index_key], window[start_key] = index, start
            window[owned_key] = owned = np.zeros(window_length, bool)
            is_last = stop >= token_count
            owned_start = self._context_length if index else 0
            owned_stop = len(body) if is_last else starts.step + self._context_length
            owned[prefix_length + owned_start : prefix_length + owned_stop] = True
            windows.append(window)
        return windows

    def _resolve_part(self, part: _AffixPart, element: Any, tokens: Array) -> Array:
        """Returns the values of `part`, with the feature spec of `tokens`."""
        if not isinstance(part, str):
            return part.repeat_like(tokens, 1)
        values = access.get_array(element, part)
        if not len(values):
            return tokens[:0]
        if values.dtype == tokens.dtype and values.shape[1:] == tokens.shape[1:]:
            return values
        if not FeatureSpec.from_array(tokens).can_hold_values(values):
            raise access.make_cast_error(part, values, self._feature, tokens)
        return values.astype(tokens.dtype)

    def _check_affix_length(self, affix_length: int) -> None:
        if self._length - affix_length <= self._overlap:
            raise ValueError(
                f"Windows of {self._feature!r} have length={self._length}, and prefix "
                f"and suffix take {affix_length} tokens. The remainder must exceed "
                f"overlap={self._overlap}. Increase length, or reduce the other three."
            )


class _UnboundedFanOut(int):
    """A `max_fan_out` that raises when a `MapDataset` divides an index by it.

    `grain.DataLoader` only uses it to compute record indices, so it is unaffected.
    """

    def _reject_division(self, _: Any) -> NoReturn:
        raise ValueError(
            "SlidingWindows emits a variable number of windows, but a MapDataset "
            "requires a fixed fan-out. Use `dataset.to_iter_dataset().apply(windows)`."
        )

    __rtruediv__ = __rdivmod__ = _reject_division


def _parse_affix(argument_name: str, parts: Any) -> list[_AffixPart]:
    if isinstance(parts, str | Integral) or parts is None:
        raise ValueError(
            f"{argument_name} is {parts!r}. Pass a sequence, such as [{parts!r}]."
        )
    description = f"A token of {argument_name}"
    return [
        part
        if isinstance(part, str)
        else access.Constant(
            description, arguments.check_integer(description, part, minimum=0)
        )
        for part in parts
    ]


def _make_empty_array(fill_value: Any, raw_value: Any, dtype: np.dtype[Any]) -> Array:
    """Returns `[0, *fill_value.shape]`, in its dtype too if `raw_value` has none."""
    if isinstance(raw_value, list | tuple):
        dtype = np.asarray(fill_value).dtype
    return np.empty((0, *np.shape(fill_value)), dtype)


def _set_arrow_columns(table: Any, columns: Mapping[str, list[Any]]) -> Any:
    import pyarrow as pa

    arrays = dict(zip(table.column_names, table.columns))
    for name, values in columns.items():
        if values and np.ndim(values[0]) > 1:
            values = [value.tolist() for value in values]
        arrays[name] = pa.array(values)
    return pa.table(arrays)


class _Window(NamedTuple):
    """One window. `outputs` covers only its owned tokens, `owned_start:owned_stop`."""

    input_index: int
    index_in_text: int
    outputs: Array
    length: int
    owned_start: int
    owned_stop: int


def merge_windows(
    outputs: Iterable[Any],
    owned: Iterable[Any],
    window_index: Iterable[Any],
    *,
    text_ids: Iterable[Any] | None = None,
) -> list[Array] | dict[Any, Array]:
    """Returns one array per text, with the output for each of its tokens.

    Each argument has one entry per window: a list, or a batch as one array.

    >>> merge_windows(
    ...     outputs=[[1, 2, 3], [7], [3, 4]],
    ...     owned=[[True, True, True], [True], [False, True]],
    ...     window_index=[0, 0, 1],
    ...     text_ids=[0, 1, 0],
    ... )
    {0: array([1, 2, 3, 4]), 1: array([7])}

    Args:
        outputs: Per window, `[length, ...]`: any per-token values.
        owned: Per window, `[length]`: the mask `{feature}_owned`.
        window_index: Per window, the scalar `{feature}_window_index`.
        text_ids: Per window, a number or string that identifies its text. The windows
            may then be in any order, and the result is a dict sorted by ID. Without
            it the result is a list, and the windows must be in the order in which
            `SlidingWindows` emitted them, from one stream.
    """
    arguments = {"outputs": outputs, "owned": owned, "window_index": window_index}
    if text_ids is not None:
        arguments["text_ids"] = text_ids
    columns = {name: _to_list(column) for name, column in arguments.items()}
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"Argument lengths differ: {counts}. Pass one entry per window in each."
        )
    records = zip(columns["outputs"], columns["owned"], columns["window_index"])
    windows = [_parse_window(index, *record) for index, record in enumerate(records)]
    if text_ids is None:
        return list(map(_concatenate_outputs, _group_by_order(windows)))
    texts = _group_by_id(windows, columns["text_ids"])
    return {text_id: _concatenate_outputs(texts[text_id]) for text_id in sorted(texts)}


def _concatenate_outputs(windows: list[_Window]) -> Array:
    return np.concatenate([window.outputs for window in windows])


def _to_list(column: Any) -> list[Any]:
    # One transfer for a device array, instead of one per window.
    return list(np.asarray(column) if hasattr(column, "shape") else column)


def _parse_window(index: int, output: Any, owned: Any, window_index: Any) -> _Window:
    output, owned = np.asarray(output), np.asarray(owned, bool)
    if output.shape[:1] != owned.shape:
        raise ValueError(
            f"Window {index:,} has outputs of shape {output.shape}, but its owned "
            f"mask has shape {owned.shape}. Pass an output for every token."
        )
    index_in_text = _to_scalar("window_index", window_index, index)
    mask_bytes = owned.tobytes()
    start, stop = mask_bytes.find(1), mask_bytes.rfind(1) + 1
    return _Window(index, index_in_text, output[owned], len(owned), start, stop)


def _to_scalar(argument_name: str, value: Any, input_index: int) -> Any:
    array = np.asarray(value)
    if array.size != 1:
        raise ValueError(
            f"{argument_name}[{input_index}] must be one value, but has shape "
            f"{array.shape}. If the windows are packed, give each an example_id and "
            "`unpack` them first."
        )
    return array.item()


def _group_by_id(windows: list[_Window], ids: list[Any]) -> dict[Any, list[_Window]]:
    texts: dict[Any, list[_Window]] = {}
    for window, text_id in zip(windows, ids):
        key = _to_scalar("text_ids", text_id, window.input_index)
        texts.setdefault(key, []).append(window)
    for text_id, text in texts.items():
        text.sort(key=lambda window: window.index_in_text)
        indices = [window.index_in_text for window in text]
        if indices != list(range(len(text))):
            raise ValueError(
                f"Text {text_id!r} has window_index values {indices}, but expected 0 "
                f"to {len(text) - 1}. Pass each window once, and a unique ID per text."
            )
    return texts


def _group_by_order(windows: list[_Window]) -> list[list[_Window]]:
    texts: list[list[_Window]] = []
    max_length = max((window.length for window in windows), default=0)
    # If padding made all lengths equal, only the masks show which windows are full.
    may_be_padded = all(window.length == max_length for window in windows)
    max_stop = max((w.owned_stop for w in windows if may_be_padded), default=0)
    for window in windows:
        if window.index_in_text == 0:
            texts.append([window])
            continue
        if not texts or window.index_in_text != len(texts[-1]):
            expected = f"0 or {len(texts[-1])}" if texts else "0"
            raise ValueError(
                f"window_index[{window.input_index}] is {window.index_in_text}, but "
                f"expected {expected}. {_ORDER_REMEDY}"
            )
        previous = texts[-1][-1]
        # Only a full window has a successor. It owns all its remaining tokens, except
        # a part of the overlap that is at most the successor's leading context.
        context_length = window.owned_start - texts[-1][0].owned_start
        previous_stop = previous.owned_stop + context_length
        if previous.length < max_length or previous_stop < max_stop:
            raise ValueError(
                f"window_index[{window.input_index}] is {window.index_in_text}, but "
                "expected 0: the previous window is not full, so it appears to end "
                f"another text. {_ORDER_REMEDY}"
            )
        texts[-1].append(window)
    return texts

"""Rejects token files that hold a mask, text, offsets or tokens of another width.

A file is a suspect if its head looks like one of those. Since a head may be atypical,
a sample of the whole file decides. Content that could be tokens of a tiny vocabulary
or a run of one token is rejected only on evidence from its name or the other files.
"""

import codecs
import itertools
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.io import files
from grain_packing._src.sources.format_detection import (
    EXCLUDE_REMEDY,
    MASK_REMEDY,
    TOKEN_SUFFIXES,
)

if TYPE_CHECKING:
    from grain_packing._src.sources.token_files import Separators, TokenShard

_SAMPLE_WINDOW_COUNT = 8
_SAMPLE_WINDOW_BYTES = 8192
# Bounds the memory of the samples that are requested together.
_SUSPECT_CHUNK_SIZE = 256
# No vocabulary is so large that the upper 16 bits of a token ID exceed this.
_MAX_UPPER_HALF = 15
# Fewer distinct values are too little evidence to reject a file.
_MIN_DISTINCT_VALUES = 16
_MIN_DISTINCT_HIGH_BYTES = 4
_MIN_DOCUMENT_COUNT = 4
_MIN_JSON_BYTES = 8
_MAX_OFFSET = 2**48
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_JSON_DOCUMENT = re.compile(rb'\s*(\{\s*".*\}|\[.*\])\s*', re.DOTALL)
_MASK_NAME = re.compile(r"(?<![a-z])masks?(?![a-z])", re.IGNORECASE)
_TEXT_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".md")


def check_contents(
    shards: Sequence["TokenShard"], heads: Sequence[bytes], separators: "Separators"
) -> None:
    """`heads` has the first bytes of each shard's file."""
    checker = _ContentChecker(shards, heads, separators)
    suspects = [pair for pair in zip(shards, heads) if checker.is_suspect(*pair)]
    for chunk in itertools.batched(suspects, _SUSPECT_CHUNK_SIZE):
        for (shard, head), sample in zip(chunk, _read_samples(chunk)):
            if problem := checker.find_problem(shard, head, sample):
                raise make_file_error(shard.file.name, problem)


class _ContentChecker:
    """Judges one file at a time, in the context of the others."""

    def __init__(
        self,
        shards: Sequence["TokenShard"],
        heads: Sequence[bytes],
        separators: "Separators",
    ) -> None:
        self._shards = shards
        self._heads = heads
        self._separator_ids = [token for token in separators if token is not None]

    def is_suspect(self, shard: "TokenShard", head: bytes) -> bool:
        data = head[shard.data_offset :]
        return bool(data) and (
            _is_binary(data)
            or self._is_text(shard, data)
            or _find_offsets(shard, data) is not None
            or self._infer_itemsize(shard, data) != shard.dtype.itemsize
        )

    def find_problem(
        self, shard: "TokenShard", head: bytes, sample: bytes
    ) -> str | None:
        data = head[shard.data_offset :]
        if _is_binary(data + sample) and self._is_mask(shard, sample):
            return f"is not tokens, but a mask: its bytes are 0 and 1. {MASK_REMEDY}."
        if self._is_text(shard, data) and not _CONTROL_BYTE.search(sample):
            return (
                f"is not {shard.dtype} tokens, but text that starts with "
                f"{data[:24]!r}. To omit it, {EXCLUDE_REMEDY}. To read it as "
                "byte-level tokens, create a source of its own with dtype=np.uint8."
            )
        offsets = _find_offsets(shard, sample)
        if offsets is not None and self._are_offsets(shard, offsets):
            return (
                f"is not tokens, but offsets that increase from 0 to {offsets[-1]:,}. "
                f"Move it to another directory, or {EXCLUDE_REMEDY}."
            )
        itemsize = self._infer_itemsize(shard, data)
        if shard.dtype.itemsize != itemsize == self._infer_itemsize(shard, sample):
            return (
                f"does not appear to hold {shard.dtype} tokens: it starts with "
                f"{_view_tokens(shard, data)[:8].tolist()}. Pass "
                f"dtype=np.uint{8 * itemsize}."
            )
        return None

    @locked_cached_property
    def _token_counts(self) -> set[int]:
        """The sizes of the files that have too many distinct values for a mask."""
        return {
            len(shard)
            for shard, head in zip(self._shards, self._heads)
            if _is_diverse(shard.decode_head(head))
        }

    @locked_cached_property
    def _possible_last_offsets(self) -> set[int]:
        """The size of each file that does not hold offsets, and the sum of those."""
        counts = [
            len(shard)
            for shard, head in zip(self._shards, self._heads)
            if _find_offsets(shard, head[shard.data_offset :]) is None
        ]
        return {sum(counts), *counts} - {0}

    @locked_cached_property
    def _token_file_stems(self) -> set[str]:
        """The names of the files with a token suffix, with and without it."""
        names = {shard.file.name for shard in self._shards}
        names = {name for name in names if name.endswith(TOKEN_SUFFIXES)}
        return names | {os.path.splitext(name)[0] for name in names}

    def _is_mask(self, shard: "TokenShard", sample: bytes) -> bool:
        """Decides for a file whose `sample` has only the bytes 0 and 1."""
        file, itemsize = shard.file, shard.dtype.itemsize
        values = np.unique(_view_tokens(shard, sample)).tolist()
        if _MASK_NAME.search(os.path.basename(file.name)):
            return True
        if itemsize == 1:
            return len(values) == 2 and len(shard) in self._token_counts
        if shard.data_offset or shard.index_file is not None:
            return False
        # Several bytes of a raw mask make up each value.
        if max(values, default=0) >> 16 > _MAX_UPPER_HALF:
            return True
        if (
            values == [0, 1, 256, 257]
            and not np.isin(values[2:], self._separator_ids).any()
        ):
            return True
        if file.size not in self._token_counts:
            return False
        if values == [0]:
            # A mask of short answers to long prompts may be 0 in the whole sample.
            return _is_sparse_mask(file)
        # One repeated value is padding, unless it is made of an all-true mask.
        return values[-1] > 1 if len(values) > 1 else 0 not in sample

    def _is_text(self, shard: "TokenShard", data: bytes) -> bool:
        if shard.data_offset or _CONTROL_BYTE.search(data) or not _is_utf8(data):
            return False
        name = shard.file.name
        is_sidecar = os.path.splitext(name)[0] in self._token_file_stems
        if is_sidecar and not name.endswith(TOKEN_SUFFIXES):
            return True
        # Text is valid as byte-level tokens, and exceeds any token ID as 4 bytes.
        if shard.dtype.itemsize != 2:
            return shard.dtype.itemsize > 2
        is_json = len(data) >= _MIN_JSON_BYTES and _JSON_DOCUMENT.fullmatch(data)
        if is_json or name.endswith(_TEXT_SUFFIXES):
            return True
        has_many_high_bytes = len(set(data[1::2])) >= _MIN_DISTINCT_HIGH_BYTES
        return has_many_high_bytes and _is_diverse(_view_tokens(shard, data))

    def _are_offsets(self, shard: "TokenShard", offsets: Array) -> bool:
        """Decides for sorted values, which `np.arange` in a user's test gives too."""
        if "offset" in os.path.basename(shard.file.name).lower():
            return True
        gaps = np.diff(offsets)
        if _is_diverse(gaps):
            return bool(self._possible_last_offsets)
        has_documents = len(gaps) >= _MIN_DOCUMENT_COUNT and np.median(gaps) > 1
        return bool(has_documents) and offsets.item(-1) in self._possible_last_offsets

    def _infer_itemsize(self, shard: "TokenShard", data: bytes) -> int:
        """Detects raw tokens that are twice or half as wide as their dtype."""
        tokens = _view_tokens(shard, data)
        if shard.data_offset or shard.index_file is not None:
            return tokens.itemsize
        if _are_token_halves(tokens):
            return 2 * tokens.itemsize
        return 2 if _are_uint16_pairs(tokens, self._separator_ids) else tokens.itemsize


def _read_samples(suspects: Sequence[tuple["TokenShard", bytes]]) -> list[bytes]:
    """Returns evenly spaced windows of each shard, from its start to its end."""
    range_lists = []
    for shard, head in suspects:
        size = shard.file.size - shard.data_offset
        windows = [(0, size)]
        if size > 2 * _SAMPLE_WINDOW_COUNT * _SAMPLE_WINDOW_BYTES:
            last_start = size - _SAMPLE_WINDOW_BYTES
            # Multiples of 8 keep values of every width aligned.
            starts = (
                np.linspace(0, last_start, _SAMPLE_WINDOW_COUNT, dtype=int) // 8 * 8
            )
            windows = [(start, _SAMPLE_WINDOW_BYTES) for start in starts.tolist()]
            windows[-1] = (windows[-1][0], size - windows[-1][0])
        offset = shard.data_offset
        range_lists.append([(shard.file, head, offset + s, n) for s, n in windows])
    return list(map(b"".join, files.read_range_lists(range_lists)))


def _view_tokens(shard: "TokenShard", data: bytes) -> Array:
    token_count = len(data) // shard.dtype.itemsize
    tokens = np.frombuffer(data, shard.stored_dtype, token_count)
    return tokens.astype(shard.dtype, copy=False)


def _is_binary(data: bytes) -> bool:
    return not data.lstrip(b"\0\1")


def _is_diverse(values: Array) -> bool:
    return len(np.unique(values)) >= _MIN_DISTINCT_VALUES


def _is_utf8(data: bytes) -> bool:
    try:
        # The data may end within a character.
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        return False
    return True


def _is_sparse_mask(file: files.File) -> bool:
    """Returns whether the first part of `file` that is not all 0 is binary."""
    starts = range(0, file.size, files.PART_BYTES)
    ranges = [(file, s, min(files.PART_BYTES, file.size - s)) for s in starts]
    maxima = (part.max() for part in files.stream_ranges(ranges))
    return bool(next(filter(None, maxima), 0) == 1)


def _find_offsets(shard: "TokenShard", data: bytes) -> Array | None:
    """Returns the values of `data` if they are sorted and start at 0."""
    if not data.startswith(bytes(shard.dtype.itemsize)):
        return None
    views = [_view_tokens(shard, data)]
    if not shard.data_offset:
        # `tofile` writes offsets as int64, whatever the dtype of the tokens.
        views.append(np.frombuffer(data, "<i8", len(data) // 8))
    for values in views:
        is_in_range = len(values) > 1 and values[0] == 0 < values[-1] < _MAX_OFFSET
        if is_in_range and (values[1:] >= values[:-1]).all():
            return values
    return None


def _are_token_halves(tokens: Array) -> bool:
    """Returns whether every second value is as small as the upper half of an ID."""
    if tokens.itemsize not in (2, 4) or len(tokens) < 2:
        return False
    max_upper_half = _MAX_UPPER_HALF if tokens.itemsize == 2 else 0
    if tokens[1::2].max() > max_upper_half or tokens[1::2].min() < 0:
        return False
    is_large = np.abs(np.unique(tokens[::2])) > _MAX_UPPER_HALF
    return bool(is_large.sum() >= _MIN_DISTINCT_VALUES)


def _are_uint16_pairs(tokens: Array, separator_ids: list[int]) -> bool:
    """Returns whether most values exceed any token ID, and none is a separator."""
    if tokens.itemsize != 4 or len(tokens) < _MIN_DISTINCT_VALUES:
        return False
    upper_halves = tokens.view(np.uint32) >> 16
    if np.count_nonzero(upper_halves > _MAX_UPPER_HALF) < 0.7 * len(tokens):
        return False
    return _is_diverse(upper_halves) and not np.isin(tokens, separator_ids).any()

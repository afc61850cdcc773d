"""Checks raw token files against the index beside them: `.idx` or `.ds.index`.

Only the first and the last entries are read, since an index may have gigabytes.
datatrove's `.ds.index` is a uint64 per document: its end, in tokens.
"""

import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.io import files, urls
from grain_packing._src.io.files import File, HeadRange
from grain_packing._src.io.paths import FileList
from grain_packing._src.sources import megatron_index

if TYPE_CHECKING:
    from grain_packing._src.sources.token_files import Separators, TokenShard

_INDEX_SUFFIXES = {".bin": ".idx", ".ds": ".ds.index"}
_DATATROVE_DTYPES: list[np.dtype[Any]] = [np.dtype("<u2"), np.dtype("<u4")]
# This many int32 sizes follow Megatron's header within the head of its index.
_SEQUENCE_SAMPLE_SIZE = 1000
_BOUNDARY_SAMPLE_SIZE = 8
# Bounds the memory of the entries that are requested together.
_INDEX_CHUNK_SIZE = 1024


class TokenIndex(NamedTuple):
    """What an index says of its token file, whose size it matches.

    Attributes:
        file: The index.
        dtype: The dtype of the tokens, or None if there is no token.
        ends: The ends of the first documents, in tokens, without empty documents.
    """

    file: File
    dtype: np.dtype[Any] | None
    ends: Array

    @property
    def is_megatron(self) -> bool:
        return self.file.name.endswith(".idx")

    def select_dtype(
        self, token_file: File, dtype: np.dtype[Any] | None
    ) -> np.dtype[Any] | None:
        """Returns the dtype to read `token_file` with, given the user's `dtype`."""
        if self.dtype is None:
            return dtype
        if self.dtype.kind == "f":
            remedy = "Read it with MegatronDataSource"
        elif dtype is None:
            return self.dtype if self.is_megatron else None
        elif _reads_same_ids(self.dtype, dtype):
            return dtype
        else:
            remedy = f"Pass dtype=np.{self.dtype}"
        raise make_file_error(
            token_file.name,
            f"has {self.dtype} tokens according to {self.file.name!r}, but "
            f"dtype={dtype}. {remedy}.",
        )


def _reads_same_ids(stored_dtype: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    # No token ID sets the sign bit of 4 bytes.
    can_hold_ids = dtype.kind in ("u", stored_dtype.kind) or dtype.itemsize >= 4
    is_little_endian = dtype == dtype.newbyteorder("<")
    return dtype.itemsize == stored_dtype.itemsize and is_little_endian and can_hold_ids


class _Pair(NamedTuple):
    """A token file and its index, each with its first bytes."""

    file: File
    head: bytes
    index_file: File
    index_head: bytes

    def locate_entries(self) -> list[HeadRange]:
        """Returns the ranges of the index that `parse_entries` takes."""
        size = self.index_file.size
        if not self.index_file.name.endswith(".idx"):
            return [(self.index_file, self.index_head, max(0, size - 8), min(size, 8))]
        header = megatron_index.parse_header(self.index_file, self.index_head)
        # Each range has the last entry of one section, and the first ones of the next.
        pointer_count = min(header.sequence_count, _SEQUENCE_SAMPLE_SIZE)
        boundary_count = min(header.boundary_count, _SEQUENCE_SAMPLE_SIZE)
        ranges = [
            (header.pointers_offset - 4, 4 + 8 * pointer_count),
            (header.boundaries_offset - 8, 8 + 8 * boundary_count),
        ]
        return [(self.index_file, self.index_head, *span) for span in ranges]

    def parse_entries(self, parts: list[bytes]) -> TokenIndex:
        if self.index_file.name.endswith(".idx"):
            dtype, ends = self._parse_megatron_entries(*parts)
        else:
            dtype, ends = self._parse_datatrove_entries(*parts)
        return TokenIndex(self.index_file, dtype, np.unique(ends[ends > 0]))

    def _parse_megatron_entries(
        self, pointer_part: bytes, boundary_part: bytes
    ) -> tuple[np.dtype[Any] | None, Array]:
        header = megatron_index.parse_header(self.index_file, self.index_head)
        pointers = np.frombuffer(pointer_part[4:], "<i8")
        sizes = np.frombuffer(
            self.index_head, "<i4", len(pointers), header.sizes_offset
        )
        ends = sizes.cumsum(dtype=np.int64)
        if header.has_boundaries:
            boundaries = np.frombuffer(boundary_part[8:], "<i8")
            ends = ends[boundaries[(boundaries > 0) & (boundaries <= len(ends))] - 1]
        if header.sequence_count > len(sizes):
            sizes = np.append(sizes, np.frombuffer(pointer_part[:4], "<i4"))
            pointers = np.append(pointers, np.frombuffer(boundary_part[:8], "<i8"))
        dtype = megatron_index.check_bin_file(
            self.index_file.name,
            header.dtype_code,
            sizes,
            pointers,
            self.file,
            self.head,
        )
        return dtype, ends

    def _parse_datatrove_entries(
        self, last_entry: bytes
    ) -> tuple[np.dtype[Any] | None, Array]:
        token_count = int.from_bytes(last_entry, "little")
        dtypes = {token_count * dtype.itemsize: dtype for dtype in _DATATROVE_DTYPES}
        if self.file.size not in dtypes or self.index_file.size % 8:
            raise make_file_error(
                self.file.name,
                f"has {self.file.size:,} bytes, but {self.index_file.name!r} ends at "
                f"token {token_count:,}, of 2 or 4 bytes each. One of them is "
                "truncated. Copy both again.",
            )
        dtype = dtypes[self.file.size] if token_count else None
        return dtype, np.frombuffer(self.index_head, "<i8")


def open_indices(
    file_list: FileList,
    raw_files: dict[str, tuple[File, bytes]],
    options: files.StorageOptions,
) -> dict[str, TokenIndex]:
    """Returns the index of each path in `raw_files` that has one, and checks sizes."""
    index_paths = {}
    for path in raw_files:
        name, query = urls.split_query(path)
        stem, suffix = os.path.splitext(name)
        if suffix in _INDEX_SUFFIXES:
            index_path = stem + _INDEX_SUFFIXES[suffix] + query
            if file_list.may_have_sibling(path, index_path):
                index_paths[path] = index_path
    pairs = {}
    opened_files = files.open_optional_files(list(index_paths.values()), options)
    for path, opened in zip(index_paths, opened_files):
        if opened is not None and _is_index(*opened):
            pairs[path] = _Pair(*raw_files[path], *opened)
    indices = {}
    for paths in itertools.batched(pairs, _INDEX_CHUNK_SIZE):
        part_lists = files.read_range_lists([pairs[p].locate_entries() for p in paths])
        for path, parts in zip(paths, part_lists):
            indices[path] = pairs[path].parse_entries(parts)
    return indices


def _is_index(file: File, head: bytes) -> bool:
    # Other tools write their own formats to `.idx` files.
    return head.startswith(megatron_index.MAGIC) or not file.name.endswith(".idx")


def read_offsets(index_files: Sequence[File], shard_offsets: Array) -> Array:
    """Returns the boundaries in datatrove's indices, counted across all shards."""
    parts = files.stream_ranges([(file, 0, file.size) for file in index_files])
    offsets = [np.zeros(1, np.int64)]
    for file, data, shard_offset in zip(index_files, parts, shard_offsets):
        ends = data.view("<i8")
        is_decreasing = np.diff(ends, prepend=0) < 0
        if is_decreasing.any():
            entry = is_decreasing.argmax()
            raise make_file_error(
                file.name,
                f"is corrupt: entry {entry:,} is {ends[entry]:,}, but the entries must "
                "be non-decreasing from 0. Copy it again.",
            )
        offsets.append(ends + shard_offset)
    return np.concatenate(offsets)


class IndexedShard(NamedTuple):
    """A non-empty raw shard, the first bytes of its file, and its index."""

    shard: "TokenShard"
    head: bytes
    token_index: TokenIndex

    def list_boundaries(self) -> list[int]:
        """Returns the ends of the first documents, other than the end of the file."""
        ends = self.token_index.ends[:_BOUNDARY_SAMPLE_SIZE]
        return [end for end in ends.tolist() if end < len(self.shard)]

    def list_head_boundaries(self) -> list[int]:
        """Like `list_boundaries`, but only those that need no read."""
        token_count = len(self.head) // self.shard.dtype.itemsize
        return [end for end in self.list_boundaries() if end < token_count]

    def list_chunk_boundaries(self) -> list[int]:
        """Returns the first multiples of `shuffle_chunk_size`, if the index has one."""
        ends, token_count = self.token_index.ends, len(self.shard)
        for size in ends[token_count % ends == 0].tolist():
            multiples = range(size, min(token_count, ends[-1] + 1), size)
            if len(multiples) <= len(ends) and np.isin(multiples, ends).all():
                return list(multiples[:_BOUNDARY_SAMPLE_SIZE])
        return []


def check_separators(shards: Sequence[IndexedShard], separators: "Separators") -> None:
    """Rejects `separators` that would join the documents of an index."""
    for chunk in itertools.batched(shards, _INDEX_CHUNK_SIZE):
        megatron_shards = [s for s in chunk if s.token_index.is_megatron]
        datatrove_shards = [s for s in chunk if not s.token_index.is_megatron]
        _check_megatron_separators(megatron_shards, separators)
        _check_datatrove_separators(datatrove_shards, separators)


def _read_boundaries(
    shards: list[IndexedShard], end_lists: list[list[int]]
) -> list[list[list[int]]]:
    """Returns, for each of a shard's ends, the token before it and any one after it."""
    range_lists = []
    for (shard, head, _), ends in zip(shards, end_lists):
        itemsize = shard.dtype.itemsize
        offsets = [(end - 1) * itemsize for end in ends]
        sizes = [min(2 * itemsize, shard.file.size - offset) for offset in offsets]
        range_lists.append([(shard.file, head, *span) for span in zip(offsets, sizes)])
    return [
        [np.frombuffer(part, indexed.shard.dtype).tolist() for part in parts]
        for indexed, parts in zip(shards, files.read_range_lists(range_lists))
    ]


def _is_separated(tokens: list[int], separators: "Separators") -> bool:
    """Returns whether the two `tokens` around a document's end are its separators."""
    if None not in separators:
        return tokens == list(separators)
    # One token between documents can be passed as either eos_id or bos_id.
    return any(token in separators for token in tokens)


def _check_datatrove_separators(
    shards: list[IndexedShard], separators: "Separators"
) -> None:
    """Requires every sampled boundary to be separated, since most are in any case."""
    end_lists = [
        [*s.list_head_boundaries(), *s.list_chunk_boundaries(), len(s.shard)]
        for s in shards
    ]
    boundary_lists = _read_boundaries(shards, end_lists)
    for (shard, head, index), ends, boundaries in zip(
        shards, end_lists, boundary_lists
    ):
        # The file's end has no next token, so pair it with the file's start.
        boundaries[-1].append(shard.decode_head(head).item(0))
        for end, tokens in zip(ends, boundaries):
            if not _is_separated(tokens, separators):
                raise make_file_error(
                    shard.file.name,
                    f"has a document that ends after {end:,} tokens according to "
                    f"{index.file.name!r}, but not with {separators.format_ids()}: its "
                    f"last token is {tokens[0]}. Check the IDs. If datatrove wrote it "
                    "with shuffle_chunk_size or without eos_token, read it with "
                    f"TokenDataSource(paths, dtype=np.{shard.dtype}, use_index=True).",
                )


def _check_megatron_separators(
    shards: list[IndexedShard], separators: "Separators"
) -> None:
    """Requires one separated boundary per file, since long texts may be split."""

    def is_unseparated(boundaries: list[list[int]]) -> bool:
        return not any(_is_separated(tokens, separators) for tokens in boundaries)

    # Most files pass with no read, or with one if their first document is long.
    end_lists = [s.list_head_boundaries() or s.list_boundaries()[:1] for s in shards]
    is_suspect = map(is_unseparated, _read_boundaries(shards, end_lists))
    suspects = list(itertools.compress(shards, is_suspect))
    end_lists = [suspect.list_boundaries() for suspect in suspects]
    for suspect, boundaries in zip(suspects, _read_boundaries(suspects, end_lists)):
        last_tokens = {tokens[0] for tokens in boundaries}
        if not is_unseparated(boundaries) or _has_chunks(suspect, last_tokens):
            continue
        remedy = "Check the IDs, or read it with MegatronDataSource, which needs none"
        if len(last_tokens) == 1:
            remedy = f"They all end with one token: pass eos_id={last_tokens.pop()}"
        raise make_file_error(
            suspect.shard.file.name,
            f"has none of its first {len(boundaries)} documents separated by "
            f"{separators.format_ids()}, according to "
            f"{suspect.token_index.file.name!r}. {remedy}.",
        )


def _has_chunks(indexed: IndexedShard, last_tokens: set[int]) -> bool:
    """Returns whether the index may list rows of one length, instead of documents."""
    ends = indexed.list_boundaries()
    if len(set(np.diff(ends, prepend=0).tolist())) > 1:
        return False
    if len(last_tokens) > 1 or len(ends) < _BOUNDARY_SAMPLE_SIZE:
        return True
    # A last token that is repeated is padding, not a separator.
    (last_pairs,) = _read_boundaries([indexed], [[max(1, end - 1) for end in ends]])
    return any(first == second for first, second in last_pairs)

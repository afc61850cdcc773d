"""Megatron's indexed datasets: flat tokens in a `.bin` file, and an `.idx` file."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from grain_packing._src.core import arguments
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.io import files, urls
from grain_packing._src.io.files import File, MappedFiles
from grain_packing._src.io.paths import FileList, FileNaming, Paths, open_paths
from grain_packing._src.sources import format_detection, megatron_index, token_files
from grain_packing._src.sources.megatron_index import IndexHeader
from grain_packing._src.sources.sharded_source import ShardedSource
from grain_packing._src.sources.token_files import TokenShard

_SUFFIXES = (".idx", ".bin")


class _ShardLayout(NamedTuple):
    """Ints for one shard, or `[n]` arrays for the shards of n documents."""

    # Byte offsets in the mapping of all `.idx` files.
    sizes_offset: Any
    pointers_offset: Any
    boundaries_offset: Any  # 0 if each sequence is a document.
    first_document_index: Any
    sequence_count: Any
    bin_byte_count: Any


class _IndexView(NamedTuple):
    """The mapped `.idx` files. `int64_at[i]` is the int64 that starts at byte i."""

    int32_at: Array
    int64_at: Array
    layouts: Array  # `[_ShardLayout fields, shards]`
    first_layout: _ShardLayout


class MegatronDataSource(ShardedSource):
    """The documents of Megatron's `.bin` and `.idx` files, local or in object storage.

    `source[i]` is `{feature: tokens}`: all the sequences of document i, read-only and
    in the files' dtype. DeepSpeed's and fairseq's files are read too.

    Args:
        prefixes: The path or URL of a pair of files, with or without its suffix; a
            glob or a directory; or a list of those. All must have the same dtype.
        feature: The name of the tokens in each element.
        storage_options: For URLs, the options of obstore's `from_url`, such as an
            endpoint and credentials.

    Attributes:
        paths: The prefixes, with credentials redacted.
    """

    def __init__(
        self,
        prefixes: Paths,
        *,
        feature: str = "tokens",
        storage_options: files.StorageOptions | None = None,
    ) -> None:
        self._feature = arguments.check_name("feature", feature)
        options = files.check_storage_options(storage_options)
        naming = FileNaming(_SUFFIXES, _select_pair_files, has_prefixes=True)
        open_pairs = functools.partial(_open_pairs, options=options)
        idx_files, self._headers, bin_files, heads = open_paths(
            "prefixes", prefixes, naming, options, open_pairs
        )
        self.paths = [file.name.removesuffix(".idx") for file in idx_files]
        self._index = MappedFiles(idx_files)
        self._shards = _make_shards(self._index, self._headers, bin_files, heads)
        token_files.check_same_dtype(self._shards)
        self._itemsize = self._shards[0].dtype.itemsize
        self._all_have_boundaries = all(h.has_boundaries for h in self._headers)
        document_counts = np.array([header.document_count for header in self._headers])
        self._document_offsets = compute_offsets(document_counts)

    def __len__(self) -> int:
        return self._document_offsets.item(-1)

    def __repr__(self) -> str:
        return (
            f"MegatronDataSource({files.describe_files(self.paths)}, "
            f"feature={self._feature!r}, {len(self):,} documents)"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_view"}

    def get_cache_key(self) -> str:
        return f"{self!r} {files.hash_file_versions(self._index.files)}"

    @locked_cached_property
    def _view(self) -> _IndexView:
        data, file_starts, *_ = self._index.mapping
        layouts = []
        for index, header in enumerate(self._headers):
            start = file_starts.item(index)
            layout = _ShardLayout(
                start + header.sizes_offset,
                start + header.pointers_offset,
                start + header.boundaries_offset if header.has_boundaries else 0,
                self._document_offsets.item(index),
                header.sequence_count,
                self._shards[index].file.size,
            )
            layouts.append(layout)
        int32_at = np.ndarray(len(data) - 7, "<i4", data, strides=(1,))
        int64_at = np.ndarray(len(data) - 7, "<i8", data, strides=(1,))
        return _IndexView(int32_at, int64_at, np.array(layouts).T.copy(), layouts[0])

    def locate_documents(self, indices: Any) -> tuple[Any, Any, Any]:
        """Checks each entry against the adjacent ones, which detects a zeroed page."""
        shard_indices, layout = 0, self._view.first_layout
        if len(self._shards) > 1:
            shard_indices = self._document_offsets[1:].searchsorted(indices, "right")
            layout = _ShardLayout(*self._view.layouts[:, shard_indices])
        self._index.check_unchanged(shard_indices)
        first, stop, is_corrupt = self._read_boundaries(indices, layout)
        if np.count_nonzero(is_corrupt):
            self._raise_corrupt_index(indices, is_corrupt)
        # A document with no sequence has no pointer, so it uses the previous one.
        last = np.maximum(stop - 1, 0)
        start, end, is_corrupt = self._read_pointers(last, layout)
        if np.count_nonzero(stop - first != 1):
            has_sequences = stop > first
            first = np.minimum(first, last)
            start, _, is_first_corrupt = self._read_pointers(first, layout)
            is_corrupt = (is_corrupt | is_first_corrupt | (end < start)) & has_sequences
            end = np.where(has_sequences, end, start)
        if np.count_nonzero(is_corrupt):
            self._raise_corrupt_index(indices, is_corrupt)
        return shard_indices, start // self._itemsize, (end - start) // self._itemsize

    def _read_boundaries(self, indices: Any, layout: _ShardLayout) -> tuple[Any, ...]:
        """Returns each document's first and stop sequence, and a corruption mask."""
        local_indices = indices - layout.first_document_index
        if not np.count_nonzero(layout.boundaries_offset):
            return local_indices, local_indices + 1, False
        int64_at = self._view.int64_at
        offsets = layout.boundaries_offset + 8 * local_indices
        # For a shard without boundaries, the offsets are arbitrary but may be 0.
        self._index.load(abs(offsets - 8), 24)
        previous = int64_at[offsets - 8]
        first, stop = int64_at[offsets], int64_at[offsets + 8]
        if not self._all_have_boundaries:
            previous = np.where(layout.boundaries_offset, previous, local_indices - 1)
            first = np.where(layout.boundaries_offset, first, local_indices)
            stop = np.where(layout.boundaries_offset, stop, local_indices + 1)
        is_corrupt = (first > stop) | (stop > layout.sequence_count) | (first < 0)
        # `previous` is meaningless for a shard's first document, and rarely 0 later.
        is_suspect = (previous > first) | (previous <= 0)
        for k in np.flatnonzero(is_suspect) if np.count_nonzero(is_suspect) else ():
            end, count = np.ravel(offsets)[k], np.ravel(local_indices)[k]
            # A boundary of 0 is valid only if all earlier ones are 0 too.
            if count <= 1:
                continue
            self._index.load(end - 8 * count, 8 * count)
            if int64_at[end - 8 * count : end : 8].any():
                return first, stop, np.arange(np.size(indices)) == k
        return first, stop, is_corrupt

    def _read_pointers(self, indices: Any, layout: _ShardLayout) -> tuple[Any, ...]:
        """Returns each sequence's start and end in bytes, and a corruption mask."""
        int32_at, int64_at = self._view[:2]
        pointer_offsets = layout.pointers_offset + 8 * indices
        size_offsets = layout.sizes_offset + 4 * indices
        self._index.load(pointer_offsets, 16)
        self._index.load(size_offsets, 4)
        start = int64_at[pointer_offsets]
        is_last = indices == layout.sequence_count - 1
        end = np.where(is_last, layout.bin_byte_count, int64_at[pointer_offsets + 8])
        size = int32_at[size_offsets].astype(np.int64) * self._itemsize
        is_out_of_range = (start | size | (layout.bin_byte_count - end)) < 0
        return start, end, is_out_of_range | (end - start != size)

    def _raise_corrupt_index(self, indices: Any, is_corrupt: Any) -> NoReturn:
        """Reads the first corrupt document's entries again, to report their values."""
        index = np.ravel(indices)[np.argmax(is_corrupt)]
        shard_index = self._document_offsets[1:].searchsorted(index, "right")
        layout = _ShardLayout(*self._view.layouts[:, shard_index])
        first, stop, has_corrupt_boundaries = self._read_boundaries(index, layout)
        if np.any(has_corrupt_boundaries):
            problem = (
                f"spans sequences {first:,} to {stop:,}, but all boundaries must be "
                f"non-decreasing from 0 to {layout.sequence_count:,}"
            )
        else:
            sequence_indices = np.unique([first, stop - 1])
            starts, ends, _ = self._read_pointers(sequence_indices, layout)
            sizes = self._view.int32_at[layout.sizes_offset + 4 * sequence_indices]
            problem = (
                f"has pointers={starts.tolist()} and sizes={sizes.tolist()}, but the "
                f"next pointers are {ends.tolist()}, in a .bin file of "
                f"{layout.bin_byte_count:,} bytes with {self._itemsize} per token"
            )
        raise make_file_error(
            self._index.files[shard_index].name,
            f"is corrupt: document {index:,} {problem}. Copy or write it again.",
        )


def _select_pair_files(paths: list[str]) -> list[str]:
    """Returns the `.idx` and `.bin` paths, or all `paths` if they are prefixes."""
    return [path for path in paths if _split_path(path)[1]] or paths


def _split_path(path: str) -> tuple[str, str, str]:
    """Returns the prefix, the suffix if there is one, and the URL query."""
    name, query = urls.split_query(path)
    stem, suffix = os.path.splitext(name)
    if suffix in _SUFFIXES and not os.path.exists(name + ".idx"):
        return stem, suffix, query
    return name, "", query


def _group_pairs(paths: list[str]) -> list[dict[str, str]]:
    """Returns each shard's path by suffix. A `.bin` and its `.idx` are one shard."""
    pairs = []
    incomplete_pairs: dict[tuple[str, str], dict[str, str]] = {}
    for path in paths:
        prefix, suffix, query = _split_path(path)
        description = format_detection.describe_by_suffix(prefix)
        if description is not None and not suffix:
            problem = f"is not a Megatron dataset, but {description}."
            raise make_file_error(urls.redact_urls(path), problem)
        if pair := incomplete_pairs.pop((prefix, suffix), None):
            # The two URLs may be signed separately.
            pair[suffix] = path
            continue
        pairs.append({key: prefix + key + query for key in _SUFFIXES})
        if suffix:
            (other_suffix,) = set(_SUFFIXES) - {suffix}
            incomplete_pairs[prefix, other_suffix] = pairs[-1]
    return pairs


def _open_pairs(
    file_list: FileList, options: files.StorageOptions
) -> tuple[list[File], list[IndexHeader], list[File], list[bytes]]:
    """Returns the `.idx` files, their headers, the `.bin` files and their heads."""
    pairs = _group_pairs(file_list.paths)
    idx_files, heads = files.open_files([pair[".idx"] for pair in pairs], options)
    headers = list(map(megatron_index.parse_header, idx_files, heads))
    bin_files, heads = files.open_files([pair[".bin"] for pair in pairs], options)
    return idx_files, headers, bin_files, heads


def _make_shards(
    index: MappedFiles,
    headers: Sequence[IndexHeader],
    bin_files: Sequence[File],
    bin_heads: Sequence[bytes],
) -> list[TokenShard]:
    """Checks the ends of each index section. Other entries are checked when read."""
    # Fault in all that `_check_index` reads, at once, so an I/O error is not SIGBUS.
    _, file_starts, file_sizes, _ = index.mapping
    byte_ranges = []
    for start, size, header in zip(file_starts.tolist(), file_sizes.tolist(), headers):
        sample_size = min(megatron_index.DTYPE_SAMPLE_SIZE + 1, header.sequence_count)
        byte_ranges += [
            (start + header.sizes_offset, 4 * sample_size),
            (start + header.pointers_offset - 4, 4 + 8 * sample_size),
            (start + header.boundaries_offset - 8, 16),
            (start + header.modes_offset - 8, 8 + size - header.modes_offset),
        ]
    if index.mapping.may_fail:
        index.load(*np.array(byte_ranges).T)
    dtypes, dtypes_by_code = [], {}
    for k, (header, file, head) in enumerate(zip(headers, bin_files, bin_heads)):
        data = index.mapping.get_file(k)
        dtypes.append(_check_index(index.files[k].name, data, header, file, head))
        if file.size:
            dtypes_by_code[header.dtype_code] = dtypes[-1]
    shards = []
    for header, file, dtype in zip(headers, bin_files, dtypes):
        if not file.size:
            # An empty shard cannot resolve an ambiguous dtype code by itself.
            dtype = dtypes_by_code.get(header.dtype_code, dtype)
        shards.append(TokenShard(file, 0, file.size // dtype.itemsize, dtype))
    return shards


def _check_index(
    name: str, data: Array, header: IndexHeader, bin_file: File, bin_head: bytes
) -> np.dtype[Any]:
    """Checks the bytes `data` of the `.idx` file `name`. Returns the token dtype."""
    sizes = data[header.sizes_offset : header.pointers_offset].view("<i4")
    pointers = data[header.pointers_offset : header.boundaries_offset].view("<i8")
    boundaries = data[header.boundaries_offset : header.modes_offset].view("<i8")
    modes = data[header.modes_offset :]
    if modes.any():
        raise make_file_error(
            name,
            f"is multimodal: sequence {modes.astype(bool).argmax():,} has a mode other "
            "than 0 (text). Write the text to a separate dataset.",
        )
    if header.has_boundaries and (boundaries[0] != 0 or boundaries[-1] != len(sizes)):
        raise make_file_error(
            name,
            f"has {len(sizes):,} sequences, but its documents span sequences "
            f"{boundaries[0]:,} to {boundaries[-1]:,}. It is corrupt, or end_document "
            "was not called after each document.",
        )
    return megatron_index.check_bin_file(
        name, header.dtype_code, sizes, pointers, bin_file, bin_head
    )

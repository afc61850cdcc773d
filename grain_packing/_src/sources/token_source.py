"""Documents in flat tokens, as nanoGPT, llm.c, OLMo and datatrove store them.

Document boundaries are token offsets into the concatenation of all shards. They are
found by a scan for separators, or passed as `offsets` and validated.
"""

import collections
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from grain_packing._src.core import arguments, fingerprints
from grain_packing._src.core.concurrency import locked_cached_property
from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import (
    LOSS_MASK,
    Array,
    FeatureValueError,
    to_array,
)
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.core.progress_bar import make_progress_bar
from grain_packing._src.io import files, paths
from grain_packing._src.sources import index_files, mask_files, token_files
from grain_packing._src.sources.sharded_source import ShardedSource
from grain_packing._src.sources.token_files import Separators, TokenShard

# With more documents, workers get the offsets from a temporary file, not the pickle.
_MAX_PICKLED_OFFSETS = 4096
_OFFSETS_CHUNK_SIZE = 2**22
# The file order check identifies a file by the lengths of its first documents.
_MAX_PROBE_FILES = 2
_MAX_PROBE_TOKENS = 2**16
_MAX_PROBE_DOCUMENTS = 64
_MIN_PROBE_DOCUMENTS = 3


class TokenDataSource(ShardedSource):
    """The documents in flat token arrays: in memory, on disk or in object storage.

    `source[i]` is `{feature: tokens}`, in the tokens' dtype. A document ends at the
    end of each file, and at the boundaries set by `eos_id`, `bos_id` or `offsets`.

    >>> source = TokenDataSource(np.array([5, 6, 0, 7, 0, 8]), eos_id=0)
    >>> [element["tokens"].tolist() for element in source]
    [[5, 6, 0], [7, 0], [8]]

    Args:
        tokens: An array or a memory map; or a path, a URL, a glob or a directory, or
            a list of those.
        eos_id: The token after which a document ends. It stays in the document.
            Finding the boundaries reads every token, once for all workers.
        bos_id: The token at which a document starts. With `eos_id` too, a boundary
            lies only where `bos_id` follows `eos_id`.
        offsets: Instead of those IDs, the n + 1 token offsets of n documents, counted
            across all files: an array, or the path or URL of one in NumPy's format.
        use_index: Instead of those, read the boundaries from the `.ds.index` beside
            each of datatrove's `.ds` files.
        dtype: The dtype of raw files, regardless of their suffix. NumPy and llm.c
            files have theirs in the header, and Megatron's in the `.idx` file.
        mask_paths: One file for each token file, in the same order, with a bool or
            uint8 per token, raw or in NumPy's format. Elements get a uint8 `loss_mask`.
        feature: The name of the tokens in each element.
        storage_options: As for `MegatronDataSource`.

    Attributes:
        paths: The files, if there are any, with credentials redacted.
    """

    def __init__(
        self,
        tokens: npt.ArrayLike | paths.Paths,
        *,
        eos_id: int | None = None,
        bos_id: int | None = None,
        offsets: npt.ArrayLike | paths.Path | None = None,
        use_index: bool = False,
        dtype: npt.DTypeLike | None = None,
        mask_paths: paths.Paths | None = None,
        feature: str = "tokens",
        storage_options: files.StorageOptions | None = None,
    ) -> None:
        separators = Separators(eos_id, bos_id)
        if separators.are_specified and offsets is not None:
            raise ValueError(
                f"offsets and the separators ({eos_id=}, {bos_id=}) both set the "
                "document boundaries. Pass one of the two."
            )
        if use_index and (separators.are_specified or offsets is not None):
            raise ValueError(
                "use_index=True sets the document boundaries. Omit eos_id, bos_id and "
                "offsets."
            )
        self._feature = arguments.check_name("feature", feature)
        if mask_paths is not None and feature == LOSS_MASK:
            raise ValueError(
                f"{feature=} is also the name of the mask from mask_paths. Pass "
                "another name."
            )
        options = files.check_storage_options(storage_options)
        self._shards, heads = _open_shards(tokens, dtype, separators, options)
        if mask_paths is not None:
            self._mask_shards = mask_files.open_mask_shards(
                mask_paths, self._shards, options
            )
        self._dtype = self._shards[0].dtype
        self._separators = Separators.from_arguments(eos_id, bos_id, self._dtype)
        has_files = isinstance(self._shards[0], TokenShard)
        self.paths = [shard.file.name for shard in self._shards] if has_files else []
        self._shard_offsets = compute_offsets(np.array(list(map(len, self._shards))))
        self._index_files = _get_index_files(self._shards) if use_index else []
        self._has_user_offsets = offsets is not None
        self._offsets_file: _OffsetsFile | None = None
        if offsets is not None:
            self._load_offsets(offsets, options)
            self._check_offsets()
            if len(self._shards) > 1:
                self._check_file_order(heads)
        self._length = len(self._offsets) - 1

    @property
    def offsets(self) -> Array:
        """The n + 1 document boundaries. Pass them as `offsets` to skip the scan."""
        view = self._offsets.view()
        view.flags.writeable = False
        return view

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        location = files.describe_files(self.paths) if self.paths else "an array"
        return (
            f"TokenDataSource({location}, feature={self._feature!r}, {len(self):,} "
            f"documents, {self._shard_offsets[-1]:,} {self._dtype} tokens)"
        )

    def __getstate__(self) -> dict[str, Any]:
        is_large = len(self) >= _MAX_PICKLED_OFFSETS
        if is_large and self.paths and not self._has_user_offsets:
            self._offsets_file = self._offsets_file or self._save_offsets()
        state = dict(vars(self))
        if self._offsets_file is not None:
            state.pop("_offsets", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._offsets_file is None or self._has_user_offsets:
            return
        # The process that saved the offsets may exit, or be on another machine.
        if os.path.exists(self._offsets_file.shard.file.name):
            self._offsets = self._offsets_file.map_array()
        self._offsets_file = None

    @locked_cached_property
    def _offsets(self) -> Array:
        if self._offsets_file is not None:
            return self._offsets_file.map_array()
        if self._index_files:
            return index_files.read_offsets(self._index_files, self._shard_offsets)
        if not self._separators.are_specified:
            return np.unique(self._shard_offsets)
        return self._scan_offsets()

    def get_cache_key(self) -> str | None:
        if not self.paths or (self._has_user_offsets and self._offsets_file is None):
            return None
        shards = list(self._shards)
        if self._has_user_offsets and self._offsets_file is not None:
            shards.append(self._offsets_file.shard)
        ranges = [(s.data_offset, len(s), s.stored_dtype.str) for s in shards]
        source_files = [*(shard.file for shard in shards), *self._index_files]
        version_hash = files.hash_file_versions(source_files)
        separators = fingerprints.SEPARATORS.format(*self._separators)
        return f"{self._feature} {ranges} {version_hash} {separators}"

    def locate_documents(self, indices: Any) -> tuple[Any, Any, Any]:
        if self._has_user_offsets and self._offsets_file is not None:
            self._offsets_file.load_entries(indices)
        starts = self._offsets[indices].astype(np.int64)
        sizes = self._offsets[indices + 1].astype(np.int64) - starts
        if len(self._shards) == 1:
            return 0, starts, sizes
        shard_indices = self._shard_offsets[1:-1].searchsorted(starts, "right")
        return shard_indices, starts - self._shard_offsets[shard_indices], sizes

    def _load_offsets(self, offsets: Any, options: files.StorageOptions) -> None:
        shard = token_files.find_memmap_shard(offsets)
        if paths.is_path(offsets):
            (file,), (head,) = files.open_files([paths.to_absolute(offsets)], options)
            shard = token_files.parse_numpy_header(file, head)
        else:
            array = _to_integer_array("offsets", offsets)
        if shard is None:
            # The caller may modify its array later.
            self._offsets = array.copy()
        else:
            self._offsets_file = _OffsetsFile(shard)

    def _save_offsets(self) -> "_OffsetsFile":
        descriptor, path = tempfile.mkstemp(prefix="grain-packing-", suffix=".offsets")
        weakref.finalize(self, _remove_if_owner, path, os.getpid())
        with open(descriptor, "wb") as stream:
            stream.write(self._offsets.data)
        (file,), _ = files.open_files([path], {})
        shard = TokenShard(file, 0, len(self._offsets), self._offsets.dtype)
        return _OffsetsFile(shard)

    def _scan_offsets(self) -> Array:
        """Finds the document boundaries by reading every token."""
        separators = self._separators
        offsets = [np.zeros(1, np.int64)]
        chunk_size = files.PART_BYTES // self._dtype.itemsize
        chunks = _read_chunks(self._shards, chunk_size)
        token_count = self._shard_offsets.item(-1)
        with make_progress_bar("Finding documents", token_count, "tokens") as bar:
            for shard, shard_offset in zip(self._shards, self._shard_offsets.tolist()):
                is_valid = len(shard) <= token_files.MAX_TOKENS_WITHOUT_SEPARATOR
                for chunk_start in range(0, len(shard), chunk_size):
                    chunk = next(chunks)
                    starts = separators.find_document_starts(chunk)
                    offsets.append(starts + (shard_offset + chunk_start))
                    is_valid = is_valid or len(starts) > 0
                    if chunk_start == 0:
                        first_token = chunk[0]
                    bar.update(min(len(chunk), chunk_size))
                if not is_valid:
                    _check_single_document(shard, first_token, chunk[-1], separators)
                if len(shard):
                    offsets.append(np.array([shard_offset + len(shard)]))
        return np.concatenate(offsets)

    def _check_offsets(self) -> None:
        """Checks the user's offsets against the shard sizes."""
        offsets, shard_ends = self._offsets, self._shard_offsets[1:]
        load_view: Any = np.asarray
        if self._offsets_file is not None:
            load_view = self._offsets_file.mapped_file.load_view
        endpoints = load_view(offsets[:1]).tolist() + load_view(offsets[-1:]).tolist()
        if endpoints != [0, shard_ends[-1]]:
            location = files.describe_files(self.paths) if self.paths else "the array"
            raise ValueError(
                f"offsets spans {endpoints}, but {location} has {shard_ends[-1]:,} "
                "tokens. Pass n + 1 document boundaries from 0 to that token count."
            )
        for start in range(0, len(offsets), _OFFSETS_CHUNK_SIZE):
            chunk = load_view(offsets[start : start + _OFFSETS_CHUNK_SIZE + 1])
            is_decreasing = chunk[1:] < chunk[:-1]
            if is_decreasing.any():
                index = start + is_decreasing.argmax()
                raise ValueError(
                    f"offsets must be non-decreasing: offsets[{index}]="
                    f"{offsets[index]}, offsets[{index + 1}]={offsets[index + 1]}. "
                    "Pass boundaries, not lengths, from a file that is not corrupt."
                )
        for index in np.flatnonzero(~_is_boundary(shard_ends, offsets)):
            raise make_file_error(
                self.paths[index],
                f"ends after token {shard_ends[index]:,}, which is not in offsets. A "
                "document cannot span two files. Pass the files in the order that the "
                "offsets were saved for.",
            )

    def _check_file_order(self, heads: list[Array]) -> None:
        """Rejects offsets that have a file's documents at another file's position.

        The separators are unknown, so the most likely ones are tried. A wrong guess
        matches no documents anywhere, and therefore rejects nothing.
        """
        offsets, shard_offsets = self._offsets, self._shard_offsets.tolist()

        def matches_offsets(starts: Array, shard_index: int) -> bool:
            positions = starts + shard_offsets[shard_index]
            return bool(_is_boundary(positions, offsets).all())

        for separators in self._guess_separators(heads):
            mismatched_indices = [
                index
                for index, head in enumerate(heads)
                if not matches_offsets(separators.find_document_starts(head), index)
            ]
            # Heads may be too short to hold a boundary, so default to the first file.
            for index in (mismatched_indices or [0])[:_MAX_PROBE_FILES]:
                shard = self._shards[index]
                tokens = shard.read_tokens(0, min(len(shard), _MAX_PROBE_TOKENS))
                starts = separators.find_document_starts(tokens)[:_MAX_PROBE_DOCUMENTS]
                is_match = matches_offsets(starts, index)
                if not is_match and _contains_file(offsets, starts, len(shard)):
                    raise make_file_error(
                        shard.file.name,
                        "has documents that offsets assigns to another file. Pass the "
                        "files in the order that the offsets were saved for, or "
                        "recompute the offsets.",
                    )

    def _guess_separators(self, heads: list[Array]) -> set[Separators]:
        """Returns the most common first and last tokens of files and of documents."""
        offsets = self._offsets
        shards = [shard for shard in self._shards if len(shard)][:3]
        file_ends = [shard.read_tokens(len(shard) - 1, 1).item() for shard in shards]
        file_starts = [head.item(0) for head in heads if len(head)]
        document_ends, document_starts = [], []
        for head, start in zip(heads[:64], self._shard_offsets.tolist()):
            limits = np.array([start + 1, start + max(1, len(head))], offsets.dtype)
            first, stop = offsets.searchsorted(limits)
            boundaries = offsets[first:stop].astype(np.int64) - start
            document_ends += head[boundaries - 1].tolist()
            document_starts += head[boundaries].tolist()
        eos_ids = _find_mode(file_ends) + _find_mode(document_ends)
        bos_ids = _find_mode(file_starts) + _find_mode(document_starts)
        # One ID may be both EOS and BOS.
        shared_ids = set(file_ends[:1]) & set(file_starts[:1])
        return {
            *(Separators(eos_id=token) for token in eos_ids),
            *(Separators(bos_id=token) for token in bos_ids),
            *(Separators(token, token) for token in shared_ids),
        }


class _OffsetsFile:
    """Document offsets in a file, which each process maps."""

    def __init__(self, shard: TokenShard) -> None:
        self.shard = shard
        self.mapped_file = files.MappedFiles([shard.file])

    def map_array(self) -> Array:
        data = self.mapped_file.mapping.get_file(0)[self.shard.data_offset :]
        byte_count = len(self.shard) * self.shard.dtype.itemsize
        return data[:byte_count].view(self.shard.stored_dtype)

    def load_entries(self, indices: Any) -> None:
        """Faults in both offsets of each document, so an I/O error is not SIGBUS."""
        itemsize = self.shard.dtype.itemsize
        self.mapped_file.check_unchanged(0)
        self.mapped_file.load(self.shard.data_offset + indices * itemsize, 2 * itemsize)


def _open_shards(
    tokens: Any, dtype: Any, separators: Separators, options: files.StorageOptions
) -> tuple[list[Any], list[Array]]:
    """Returns the shards, and their heads if `tokens` consists of paths."""
    is_unordered = paths.is_unordered(tokens)
    tokens = list(tokens) if is_unordered else tokens
    is_list = isinstance(tokens, list | tuple)
    if paths.is_path(tokens) or (is_list and all(map(paths.is_path, tokens[:1]))):
        # An iterator is sorted, whereas a list keeps its order.
        tokens = iter(tokens) if is_unordered else tokens
        return token_files.open_token_shards(
            "tokens", tokens, dtype, separators, options
        )
    array = _to_integer_array("tokens", tokens)
    if dtype is not None and np.dtype(dtype) != array.dtype:
        raise ValueError(
            f"tokens is an array of {array.dtype}, but dtype={np.dtype(dtype)}. dtype "
            "applies only to raw files: omit it, and use dtype_struct to cast."
        )
    shard = token_files.find_memmap_shard(tokens)
    if shard is not None:
        return [shard], []
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return [array], []


def _get_index_files(shards: list[Any]) -> list[files.File]:
    found_files = []
    for shard in shards:
        name = shard.file.name if isinstance(shard, TokenShard) else "tokens"
        if not name.endswith(".ds") or shard.index_file is None:
            raise ValueError(
                f"use_index=True, but {name!r} is not a .ds file with a .ds.index "
                "beside it. Copy the index too, or pass eos_id, bos_id or offsets."
            )
        found_files.append(shard.index_file)
    return found_files


def _to_integer_array(argument_name: str, value: Any) -> Array:
    try:
        array = to_array(value)
    except FeatureValueError as error:
        raise ValueError(f"{argument_name} {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(
            f"{argument_name} must be a 1-D integer array, but has shape {array.shape} "
            f"and dtype {array.dtype}."
        )
    return array


def _remove_if_owner(path: str, owner_pid: int) -> None:
    # A forked process inherits the finalizer.
    if os.getpid() == owner_pid and os.path.exists(path):
        os.remove(path)


def _read_chunks(shards: Sequence[Any], chunk_size: int) -> Iterator[Array]:
    """Yields chunks that overlap by one token, so no boundary falls between two."""
    spans = [
        (shard, start, min(chunk_size + 1, len(shard) - start))
        for shard in shards
        for start in range(0, len(shard), chunk_size)
    ]
    if not isinstance(shards[0], TokenShard):
        return (shard[start : start + size] for shard, start, size in spans)
    itemsize = shards[0].dtype.itemsize
    byte_ranges = [
        (shard.file, shard.data_offset + start * itemsize, size * itemsize)
        for shard, start, size in spans
    ]
    chunks = files.stream_ranges(byte_ranges)
    return (shard.decode_bytes(data) for (shard, _, _), data in zip(spans, chunks))


def _check_single_document(
    shard: Any, first_token: int, last_token: int, separators: Separators
) -> None:
    if not separators.are_at_edges(np.array([first_token, last_token])):
        is_file = isinstance(shard, TokenShard)
        subject = f"The file {shard.file.name!r}" if is_file else "The array"
        raise separators.make_not_found_error(subject, len(shard), shard.dtype)


def _find_mode(tokens: list[int]) -> list[int]:
    """Returns the most common token in a list, which is empty if `tokens` is."""
    return [token for token, _ in collections.Counter(tokens).most_common(1)]


def _is_boundary(positions: Array, offsets: Array) -> Array:
    """Returns a mask of the `positions` that occur in the sorted `offsets`."""
    # With a different dtype, NumPy would convert all of `offsets`.
    positions = positions.astype(offsets.dtype)
    indices = offsets.searchsorted(positions).clip(max=len(offsets) - 1)
    return offsets[indices] == positions


def _contains_file(offsets: Array, starts: Array, token_count: int) -> bool:
    """Returns whether a file with these document `starts` fits `offsets` anywhere."""
    probe_lengths = np.diff(starts, prepend=0)
    # Few documents, or documents of equal length, could match by chance.
    if len(starts) < _MIN_PROBE_DOCUMENTS or len(set(probe_lengths.tolist())) < 2:
        return False
    for first in range(0, len(offsets), _OFFSETS_CHUNK_SIZE):
        lengths = np.diff(offsets[first : first + _OFFSETS_CHUNK_SIZE + len(starts)])
        candidate_count = max(0, len(lengths) - len(starts) + 1)
        candidates = np.flatnonzero(lengths[:candidate_count] == probe_lengths[0])
        for index, length in enumerate(probe_lengths):
            candidates = candidates[lengths[candidates + index] == length]
        file_ends = offsets[first + candidates].astype(np.int64) + token_count
        if _is_boundary(file_ends, offsets).any():
            return True
    return False

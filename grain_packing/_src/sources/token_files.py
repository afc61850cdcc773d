"""Flat token files (raw, NumPy or llm.c) as lazy buffers."""

import io
import mmap
import os
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from grain_packing._src.core import arguments, lazy_buffer
from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.prefetch import map_result
from grain_packing._src.core.ragged import Ragged
from grain_packing._src.core.spans import Spans
from grain_packing._src.io import files, urls
from grain_packing._src.io.files import File, submit_read
from grain_packing._src.io.local import LocalFile
from grain_packing._src.io.paths import FileList, FileNaming, open_paths
from grain_packing._src.sources import content_checks, format_detection, index_files

# More tokens than this with no separator indicate a wrong separator or dtype.
MAX_TOKENS_WITHOUT_SEPARATOR = 2**20
# A local document of this size may not fit in memory, so it is mapped, not copied.
_MIN_MAPPED_BYTES = 2**24
# The sample and shuffle indices that Megatron and its forks cache beside the tokens.
_MEGATRON_CACHE_FILE = re.compile(
    r"(/cache/\w+Dataset_indices/[^/]*"
    r"|Dataset-[\w-]*(_index\.npy|description\.txt)"
    r"|_(doc|sample|shuffle)_idx\.npy)$"
)
# llm.c's header is 256 int32 values, starting with magic, version and token count.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (20240520, 1): np.dtype("<u2"),
    (20240801, 7): np.dtype("<u4"),
}


class TokenShard(lazy_buffer.LazyBuffer):
    """`token_count` tokens in `file`, starting at the byte offset `data_offset`."""

    # The `.idx` or `.ds.index` beside `file`, if `open_token_shards` found one.
    index_file: File | None = None

    def __init__(
        self, file: File, data_offset: int, token_count: int, dtype: np.dtype[Any]
    ) -> None:
        self.file = file
        self.data_offset = data_offset
        self.stored_dtype = dtype
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self.shape = (token_count,)
        self.is_remote = file.is_remote

    @classmethod
    def submit_read(cls, spans: Ragged) -> Pending[Ragged]:
        shards: Sequence[TokenShard] = spans.buffers
        offsets: Any = shards[0].data_offset
        if spans.buffer is not None:
            dtypes = [shard.stored_dtype for shard in shards]
            distinct_dtypes = list(set(dtypes))
            if len(distinct_dtypes) > 1:
                keys = np.array(list(map(distinct_dtypes.index, dtypes)))[spans.buffer]
                return lazy_buffer.submit_groups(spans, keys, cls.submit_read)
            offsets = np.array([shard.data_offset for shard in shards])[spans.buffer]
        itemsize = shards[0].stored_dtype.itemsize
        byte_starts = spans.start * itemsize + offsets
        byte_spans = Spans(spans.buffer, byte_starts, spans.size * itemsize)
        return map_result(
            lambda data: Ragged.from_sizes(shards[0].decode_bytes(data), spans.size),
            submit_read([shard.file for shard in shards], byte_spans),
        )

    def read_tokens(self, start: int, size: int) -> Array:
        offset = self.data_offset + start * self.stored_dtype.itemsize
        byte_count = size * self.stored_dtype.itemsize
        if isinstance(self.file, LocalFile) and byte_count >= _MIN_MAPPED_BYTES:
            return self.decode_bytes(self.file.map_file()[offset : offset + byte_count])
        return self.decode_bytes(self.file.read(offset, byte_count))

    def decode_bytes(self, data: Array) -> Array:
        tokens = data.view(self.stored_dtype).astype(self.dtype, copy=False)
        tokens.flags.writeable = False
        return tokens

    def decode_head(self, head: bytes) -> Array:
        """Returns the whole tokens in `head`, the first bytes of the file."""
        data = np.frombuffer(head, np.uint8)[self.data_offset :]
        return self.decode_bytes(data[: len(data) - len(data) % self.dtype.itemsize])


class Separators(NamedTuple):
    """A document ends after each EOS, or starts at each BOS.

    With both, a boundary lies only where a BOS follows an EOS, so they may be equal.
    """

    eos_id: int | None = None
    bos_id: int | None = None

    @classmethod
    def from_arguments(cls, eos_id: Any, bos_id: Any, dtype: np.dtype[Any]) -> Self:
        info = np.iinfo(dtype)
        ids = {"eos_id": eos_id, "bos_id": bos_id}
        for name, value in ids.items():
            if value is not None:
                label = f"{name} for {dtype} tokens"
                ids[name] = arguments.check_integer(label, value, info.min, info.max)
        return cls(**ids)

    @property
    def are_specified(self) -> bool:
        return self != (None, None)

    def find_document_starts(self, tokens: Array) -> Array:
        """Returns the indices in `tokens` at which documents start, except 0."""
        if self.eos_id is None and self.bos_id is None:
            return np.zeros(0, np.int64)
        if self.eos_id is None:
            return (tokens[1:] == self.bos_id).nonzero()[0] + 1
        starts = (tokens[:-1] == self.eos_id).nonzero()[0] + 1
        return starts if self.bos_id is None else starts[tokens[starts] == self.bos_id]

    def are_at_edges(self, tokens: Array) -> bool:
        """Returns whether `tokens` starts and ends like a single document."""
        starts_with_bos = self.bos_id is None or tokens[0] == self.bos_id
        ends_with_eos = self.eos_id is None or tokens[-1] == self.eos_id
        return bool(starts_with_bos and ends_with_eos)

    def format_ids(self) -> str:
        ids = self._asdict()
        settings = [f"{name}={ids[name]}" for name in ids if ids[name] is not None]
        return " followed by ".join(settings)

    def make_not_found_error(
        self, subject: str, token_count: int, dtype: np.dtype[Any]
    ) -> ValueError:
        return ValueError(
            f"{subject} has {token_count:,} {dtype} tokens, and none is "
            f"{self.format_ids()}. Check the IDs and dtype, or omit "
            "eos_id and bos_id if each file is one document."
        )


def check_same_dtype(shards: Sequence[TokenShard]) -> None:
    for shard in shards:
        if shard.dtype != shards[0].dtype:
            raise make_file_error(
                shard.file.name,
                f"has {shard.dtype} tokens, but {shards[0].file.name!r} has "
                f"{shards[0].dtype}. If both hold tokens, create one source per dtype, "
                "and join them with MapDataset.concatenate.",
            )


def open_token_shards(
    argument_name: str,
    paths: Any,
    dtype: Any,
    separators: Separators,
    options: files.StorageOptions,
) -> tuple[list[TokenShard], list[Array]]:
    """Returns a shard and its head (first tokens) per file, and checks each file."""
    dtype = None if dtype is None else np.dtype(dtype)
    if dtype is not None and dtype.kind not in "iu":
        raise ValueError(f"dtype must be an integer dtype, but is {dtype}.")

    def open_files(file_list: FileList) -> tuple[FileList, list[File], list[bytes]]:
        return file_list, *files.open_files(file_list.paths, options)

    naming = FileNaming(format_detection.TOKEN_SUFFIXES, _exclude_sidecar_files)
    file_list, token_files, head_bytes = open_paths(
        argument_name, paths, naming, options, open_files
    )
    opened = list(zip(file_list.paths, token_files, head_bytes))
    raw_files = {path: (file, head) for path, file, head in opened if _is_raw(head)}
    indices = index_files.open_indices(file_list, raw_files, options)
    shards = [
        _parse_token_file(file, head, indices.get(path), dtype)
        for path, file, head in opened
    ]
    content_checks.check_contents(shards, head_bytes, separators)
    for shard, head in zip(shards, head_bytes):
        _check_dtype(shard, head, dtype)
    check_same_dtype(shards)
    separators = Separators.from_arguments(
        separators.eos_id, separators.bos_id, shards[0].dtype
    )
    if separators.are_specified:
        indexed_shards = [
            index_files.IndexedShard(shard, head, indices[path])
            for shard, (path, _, head) in zip(shards, opened)
            if path in indices and len(shard)
        ]
        index_files.check_separators(indexed_shards, separators)
    return shards, list(map(TokenShard.decode_head, shards, head_bytes))


def parse_numpy_header(file: File, head: bytes, kinds: str = "iu") -> TokenShard:
    """Returns the 1-D array of a `.npy` file. Its dtype has one of NumPy's `kinds`."""
    if not head.startswith(format_detection.NUMPY_MAGIC):
        if description := format_detection.describe_format(file.name, head):
            problem = f"has no NumPy header, but is {description}."
        else:
            problem = (
                "has no NumPy header. If it holds raw tokens, pass their dtype, as in "
                f"dtype=np.uint16. Otherwise, {format_detection.EXCLUDE_REMEDY}."
            )
        raise make_file_error(file.name, problem)
    stream = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        problem = f"is truncated or corrupt ({error})."
        raise make_file_error(file.name, problem) from error
    if len(shape) != 1 or dtype.kind not in kinds:
        problem = f"holds {dtype} of shape {shape}. Save a 1-D integer array."
        if dtype.kind == "b":
            problem = f"holds bool of shape {shape}. {format_detection.MASK_REMEDY}."
        raise make_file_error(file.name, problem)
    return _check_file_size(TokenShard(file, stream.tell(), shape[0], dtype))


def find_memmap_shard(array: Any) -> TokenShard | None:
    """Returns the file range behind a `np.memmap`, if other processes can read it."""
    if not isinstance(array, np.memmap) or not array.flags.c_contiguous:
        return None
    root: Any = array
    while isinstance(root.base, np.memmap):
        root = root.base
    if not isinstance(root.base, mmap.mmap) or root.mode == "c" or not root.filename:
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    if offset % array.itemsize or not os.path.exists(root.filename):
        return None
    (file,), _ = files.open_files([os.path.abspath(root.filename)], {})
    return TokenShard(file, offset, array.size, array.dtype)


def sample_windows(shards: list[TokenShard], count: int, size: int) -> list[Array]:
    """Returns `count` windows of about `size` tokens, evenly spaced over `shards`."""
    lengths = np.array(list(map(len, shards)))
    ends = lengths.cumsum()
    offsets = np.array([k * (ends.item(-1) - 1) // (count - 1) for k in range(count)])
    shard_indices = ends.searchsorted(offsets, "right").clip(max=len(shards) - 1)
    sizes = np.minimum(size, lengths[shard_indices])
    starts = offsets - (ends - lengths)[shard_indices]
    starts = np.minimum(starts, lengths[shard_indices] - sizes).clip(min=0)
    # Even starts keep the two halves of a wider token aligned.
    spans = Ragged(shards, shard_indices, starts - starts % 2, sizes + starts % 2)
    windows = lazy_buffer.read_column(spans.prune_buffers())
    return windows.spans.get_slices(windows.buffers)


def _is_raw(head: bytes) -> bool:
    is_numpy = head.startswith(format_detection.NUMPY_MAGIC)
    return not is_numpy and _parse_llmc_header(head)[0] is None


def _parse_llmc_header(head: bytes) -> tuple[np.dtype[Any] | None, int]:
    """Returns the dtype, or None for another format, and the token count."""
    magic, version, token_count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    return _LLMC_DTYPES.get((magic, version)), token_count


def _parse_token_file(
    file: File,
    head: bytes,
    index: index_files.TokenIndex | None,
    dtype: np.dtype[Any] | None,
) -> TokenShard:
    """Leaves `_check_dtype` for later, since a file that is not tokens fails it too."""
    llmc_dtype, token_count = _parse_llmc_header(head)
    if llmc_dtype is not None:
        shard = TokenShard(file, _LLMC_HEADER_BYTES, token_count, llmc_dtype)
        return _check_file_size(shard)
    if index is not None:
        dtype = index.select_dtype(file, dtype)
    if dtype is None or head.startswith(format_detection.NUMPY_MAGIC):
        return parse_numpy_header(file, head)
    description = format_detection.describe_format(file.name.removesuffix(".ds"), head)
    if description is not None and index is None:
        problem = f"is not raw {dtype} tokens, but {description}."
        raise make_file_error(file.name, problem)
    shard = TokenShard(file, 0, file.size // dtype.itemsize, dtype)
    shard.index_file = None if index is None else index.file
    return shard


def _check_dtype(shard: TokenShard, head: bytes, dtype: np.dtype[Any] | None) -> None:
    """Checks the user's `dtype` against the header or the size of a file."""
    file = shard.file
    if dtype is None:
        return
    if head.startswith(format_detection.NUMPY_MAGIC):
        description = format_detection.describe_format(file.name, head)
        problem = f"is not raw {dtype} tokens, but {description}."
    elif dtype != shard.stored_dtype and shard.data_offset:
        problem = f"has llm.c's header for {shard.dtype}, not {dtype}. Omit dtype."
    elif file.size % dtype.itemsize:
        problem = (
            f"has {file.size:,} bytes, which is not a multiple of {dtype.itemsize} for "
            f"dtype={dtype}. It is truncated, or has a different dtype."
        )
    else:
        return
    raise make_file_error(file.name, problem)


def _check_file_size(shard: TokenShard) -> TokenShard:
    expected_size = shard.data_offset + len(shard) * shard.dtype.itemsize
    if shard.file.size != expected_size:
        raise make_file_error(
            shard.file.name,
            f"is truncated or corrupt: it has {shard.file.size:,} bytes, but the "
            f"{len(shard):,} tokens in its header require {expected_size:,}. Copy it "
            "again.",
        )
    return shard


def _exclude_sidecar_files(paths: list[str]) -> list[str]:
    """Drops the index, metadata and cache files that datatrove and Megatron write."""
    names = {urls.split_query(path)[0] for path in paths}

    def is_sidecar(path: str) -> bool:
        name = urls.split_query(path)[0]
        if _MEGATRON_CACHE_FILE.search(name):
            return True
        stem, suffix = os.path.splitext(name)
        is_datatrove_sidecar = stem.endswith(".ds") and stem in names
        return is_datatrove_sidecar or (suffix == ".idx" and stem + ".bin" in names)

    return [path for path in paths if not is_sidecar(path)]

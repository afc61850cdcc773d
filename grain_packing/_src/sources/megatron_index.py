"""The header of Megatron's `.idx` file, and what it says of the `.bin` file.

The `.idx` file is little-endian, with these sections:

    header      magic, version, dtype code, sequence count, boundary count
    sizes       int32 per sequence, in tokens
    pointers    int64 per sequence, in bytes from the start of the `.bin`
    boundaries  int64 per document and one more: the index of its first sequence
    modes       int8 per sequence, in multimodal datasets only

fairseq's variant has neither the boundaries nor their count.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.io.files import File
from grain_packing._src.sources import format_detection

_HEADER = struct.Struct("<9sQBQQ")
_FAIRSEQ_HEADER_BYTES = _HEADER.size - 8
MAGIC = b"MMIDIDX\0\0"
# For each dtype code, Megatron's dtype and then those of DeepSpeed and fairseq.
_DTYPES = {
    1: ["u1"],
    2: ["i1"],
    3: ["<i2"],
    4: ["<i4"],
    5: ["<i8"],
    6: ["<f8", "<u2"],
    7: ["<f4", "<u4", "<f8"],
    8: ["<u2", "<u8"],
    9: ["<u4"],
    10: ["<u8"],
}
# Token IDs are below this, and the float32 bits of every ID except 0 are above it.
_FLOAT32_BITS_THRESHOLD = 2**29
DTYPE_SAMPLE_SIZE = 1024


class IndexHeader(NamedTuple):
    """The header of an `.idx` file, and the byte offset of each section in it."""

    dtype_code: int
    sequence_count: int
    boundary_count: int
    sizes_offset: int
    pointers_offset: int
    boundaries_offset: int
    modes_offset: int

    @property
    def has_boundaries(self) -> bool:
        # Some merged files, such as Pythia's, have only their first boundary.
        return self.boundary_count > 1

    @property
    def document_count(self) -> int:
        return self.boundary_count - 1 if self.has_boundaries else self.sequence_count


def parse_header(file: File, head: bytes) -> IndexHeader:
    remedy = "Write it with Megatron's IndexedDatasetBuilder"
    if not head.startswith(MAGIC):
        description = format_detection.describe_format(file.name, head)
        description = description or f"starts with {head[:18]!r}. {remedy}"
        raise make_file_error(file.name, f"is not a Megatron index, but {description}.")
    fields = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
    _, version, dtype_code, sequence_count, boundary_count = fields
    if version != 1 or dtype_code not in _DTYPES:
        raise make_file_error(
            file.name,
            f"has version {version} and dtype code {dtype_code}, but a Megatron index "
            f"has version 1 and a dtype code from 1 to {max(_DTYPES)}. {remedy}.",
        )
    sizes_offset = _HEADER.size
    if file.size == _FAIRSEQ_HEADER_BYTES + 12 * sequence_count:
        sizes_offset, boundary_count = _FAIRSEQ_HEADER_BYTES, 0
    pointers_offset = sizes_offset + 4 * sequence_count
    boundaries_offset = pointers_offset + 8 * sequence_count
    modes_offset = boundaries_offset + 8 * boundary_count
    if file.size not in (modes_offset, modes_offset + sequence_count):
        raise make_file_error(
            file.name,
            f"is truncated or corrupt: it has {file.size:,} bytes, but its header "
            f"requires {modes_offset:,}. Copy or write it again.",
        )
    offsets = sizes_offset, pointers_offset, boundaries_offset, modes_offset
    return IndexHeader(dtype_code, sequence_count, boundary_count, *offsets)


def check_bin_file(
    index_name: str,
    dtype_code: int,
    sizes: Array,
    pointers: Array,
    bin_file: File,
    bin_head: bytes,
) -> np.dtype[Any]:
    """Checks the size of `bin_file`, and returns the dtype of its tokens.

    `sizes`, in tokens, and `pointers`, in bytes, have one entry per sequence. Only the
    first `DTYPE_SAMPLE_SIZE + 1` entries and the last one are read.
    """
    dtype = _infer_dtype(dtype_code, sizes, pointers, bin_file, bin_head)
    bin_size = int(pointers[-1]) + int(sizes[-1]) * dtype.itemsize if len(sizes) else 0
    if bin_file.size != bin_size:
        raise make_file_error(
            bin_file.name,
            f"has {bin_file.size:,} bytes, but its index requires {bin_size:,}. It is "
            f"truncated, or {index_name!r} is corrupt or another index. Copy both "
            "again.",
        )
    return dtype


def _infer_dtype(
    dtype_code: int, sizes: Array, pointers: Array, bin_file: File, bin_head: bytes
) -> np.dtype[Any]:
    """Resolves `dtype_code` by the bytes per token of the first non-empty sequence."""
    dtypes = list(map(np.dtype, _DTYPES[dtype_code]))
    nonempty_indices = sizes[:DTYPE_SAMPLE_SIZE].nonzero()[0]
    if len(dtypes) > 1 and len(nonempty_indices):
        index = nonempty_indices.item(0)
        end = pointers[index + 1] if index + 1 < len(pointers) else bin_file.size
        itemsize = (end - pointers[index]) / sizes[index]
        dtypes = [dtype for dtype in dtypes if dtype.itemsize == itemsize] or dtypes
    if dtypes[:2] == [np.dtype("<f4"), np.dtype("<u4")]:
        bits = np.frombuffer(bin_head, "<u4", len(bin_head) // 4)
        if bits.max(initial=0) < _FLOAT32_BITS_THRESHOLD:
            return dtypes[1]
    return dtypes[0]

"""Identifies a file that was passed to the wrong source, for the error message."""

import zlib

NUMPY_MAGIC = b"\x93NUMPY"
TOKEN_SUFFIXES = (".npy", ".bin", ".ds")
EXCLUDE_REMEDY = "pass a glob or a list that has only the token files"
MASK_REMEDY = f"Pass a loss mask as mask_paths, and {EXCLUDE_REMEDY}"
_DATATROVE_REMEDY = (
    "Read its .ds files with TokenDataSource(paths, dtype=np.uint16, eos_id=...), or "
    "with np.uint32 if their .metadata contains |4"
)
_FORMATS_BY_SUFFIX = {
    ".ds": f"datatrove's format. {_DATATROVE_REMEDY}",
    ".ds.index": f"the index of a datatrove file. {_DATATROVE_REMEDY}",
    ".ds.metadata": f"the metadata of a datatrove file. {_DATATROVE_REMEDY}",
    ".ds.loss": f"the loss mask of a datatrove file. {_DATATROVE_REMEDY}",
}
_FORMATS_BY_MAGIC = {
    NUMPY_MAGIC: "NumPy's format. Omit dtype, and use TokenDataSource",
    # The bytes after a magic that is ASCII distinguish it from byte-level tokens.
    b"MMIDIDX\0\0": "a Megatron index. Use MegatronDataSource",
    b"TNTIDX\0\0": "fairseq's or early Megatron's 'lazy' index. Write it as 'mmap'",
    b"PAR1\x15": "Parquet. Use ParquetIterDataset",
    b"ARROW1\0\0": "Arrow. Use ArrowDataSource",
    b"PK\x03\x04": "a zip archive, such as .npz. Save one array with np.save",
    b"PK\x05\x06": "an empty zip archive. Save one array with np.save",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard (zstd). Decompress it",
    # pzstd starts with a skippable frame.
    b"\x50\x2a\x4d\x18\x04\0\0\0": "compressed with Zstandard (zstd). Decompress it",
    b"\xfd7zXZ\0": "compressed with xz. Decompress it",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
    **{
        b"BZh%d1AY&SY" % n: "compressed with bzip2. Decompress it" for n in range(1, 10)
    },
    b"\x89HDF\r\n\x1a\n": "HDF5. Save the tokens with np.save",
}


def describe_by_suffix(name: str) -> str | None:
    suffix = next(filter(name.endswith, _FORMATS_BY_SUFFIX), "")
    return _FORMATS_BY_SUFFIX.get(suffix)


def describe_format(name: str, head: bytes) -> str | None:
    """Returns the format and a remedy, if `name` or the bytes `head` identify it."""
    for magic, description in _FORMATS_BY_MAGIC.items():
        if head.startswith(magic):
            return description
    if _is_gzip(head):
        return "compressed with gzip. Decompress it"
    # nanoGPT writes meta.pkl. A pickle's first two bytes are also a common token.
    if name.endswith((".pkl", ".pickle")) and head.startswith(b"\x80"):
        return f"a pickle. To omit it, {EXCLUDE_REMEDY}"
    if _is_arrow_stream(head):
        return "an Arrow stream. Use ArrowDataSource"
    if _is_safetensors(head):
        return "safetensors. Save the tokens with np.save"
    return describe_by_suffix(name)


def _is_gzip(head: bytes) -> bool:
    """The magic bytes also encode two common tokens, so `head` must decompress."""
    if not head.startswith(b"\x1f\x8b\x08"):
        return False
    try:
        decompressor = zlib.decompressobj(wbits=31)
        return bool(decompressor.decompress(head, 2**16)) or decompressor.eof
    except zlib.error:
        return False


def _is_arrow_stream(head: bytes) -> bool:
    """Checks the continuation marker, the schema size and its root table offset."""
    size = int.from_bytes(head[4:8], "little")
    root = int.from_bytes(head[8:12], "little")
    return head.startswith(b"\xff" * 4) and size % 8 == 0 and 0 < root < min(size, 64)


def _is_safetensors(head: bytes) -> bool:
    """Checks for a header size followed by a JSON header."""
    size = int.from_bytes(head[:8], "little")
    keys = (b'"dtype"', b'"__metadata__"')
    return size < 2**27 and head[8:9] == b"{" and any(key in head for key in keys)

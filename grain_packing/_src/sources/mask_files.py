"""Loss masks in files of their own: one bool or uint8 per token, raw or `.npy`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grain_packing._src.core.errors import make_file_error
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.interfaces import Pending
from grain_packing._src.core.prefetch import map_result
from grain_packing._src.core.ragged import Ragged
from grain_packing._src.io import files
from grain_packing._src.io.paths import FileNaming, open_paths
from grain_packing._src.sources import format_detection, token_files
from grain_packing._src.sources.token_files import TokenShard

_NAMING = FileNaming((".npy", ".bin", ".ds.loss"))
_MASK_DTYPE = np.dtype(np.uint8)


class MaskShard(TokenShard):
    """A uint8 per token. Each read checks that all values are 0 or 1."""

    @classmethod
    def submit_read(cls, spans: Ragged) -> Pending[Ragged]:
        def check_column(column: Ragged) -> Ragged:
            if any(buffer.max(initial=0) > 1 for buffer in column.buffers):
                masks = column.spans.get_slices(column.buffers)
                for index, mask in zip(spans.get_buffer_indices(), masks):
                    spans.buffers[index].check_values(mask)
            return column

        return map_result(check_column, super().submit_read(spans))

    def read_tokens(self, start: int, size: int) -> Array:
        return self.check_values(super().read_tokens(start, size))

    def check_values(self, mask: Array) -> Array:
        if mask.max(initial=0) > 1:
            raise make_file_error(
                self.file.name,
                f"is in mask_paths, but has the value {mask.max()}. A mask has only 0 "
                "and 1: pass the mask files, or save `mask != 0`.",
            )
        return mask


def open_mask_shards(
    mask_paths: Any, shards: Sequence[TokenShard], options: files.StorageOptions
) -> list[TokenShard]:
    """Returns the uint8 mask of each of `shards`, which includes the empty ones."""
    mask_files, heads = open_paths(
        "mask_paths",
        mask_paths,
        _NAMING,
        options,
        lambda found: files.open_files(found.paths, options),
    )
    if len(mask_files) != len(shards):
        mask_names = files.describe_files([file.name for file in mask_files])
        token_names = files.describe_files(list(map(_get_shard_name, shards)))
        raise ValueError(
            f"mask_paths has {len(mask_files):,} files, {mask_names}, but there are "
            f"{len(shards):,} token files, {token_names}. Pass one mask file for each "
            "token file, in the same order."
        )
    return list(map(_parse_mask_file, mask_files, heads, shards))


def _parse_mask_file(file: files.File, head: bytes, shard: TokenShard) -> TokenShard:
    stored = TokenShard(file, 0, file.size, _MASK_DTYPE)
    if head.startswith(format_detection.NUMPY_MAGIC):
        stored = token_files.parse_numpy_header(file, head, kinds="biuf")
    if stored.dtype.itemsize != 1 or len(stored) != len(shard):
        raise make_file_error(
            file.name,
            f"has {len(stored):,} {stored.dtype} values, but is the mask of "
            f"{_get_shard_name(shard)!r}, which has {len(shard):,} tokens. mask_paths "
            "needs one bool or uint8 per token, and the order of the token files.",
        )
    mask = MaskShard(file, stored.data_offset, len(stored), _MASK_DTYPE)
    mask.check_values(np.frombuffer(head[mask.data_offset :], _MASK_DTYPE))
    return mask


def _get_shard_name(shard: Any) -> str:
    # `TokenDataSource` also takes an array.
    return shard.file.name if isinstance(shard, TokenShard) else "tokens"

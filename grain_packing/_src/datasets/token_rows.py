"""Rows of flat token files, with no index."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from grain_packing._src.core import arguments
from grain_packing._src.core.plan import MAX_COUNT
from grain_packing._src.core.schema import MAX_LENGTH
from grain_packing._src.io import files
from grain_packing._src.io.paths import Path, Paths
from grain_packing._src.random_access.exclusions import resolve_exclusions
from grain_packing._src.random_access.token_rows import (
    RowOptions,
    TokenCorpus,
    TokenRowSource,
)
from grain_packing._src.random_access.views import RowIndexMapDataset, RowMapDataset
from grain_packing._src.sources import mask_files, token_files
from grain_packing._src.sources.token_files import Separators


class FileSpan(NamedTuple):
    """The slice `[start:stop]` of a file, in tokens from its first token.

    Attributes:
        path: The absolute path, or the URL with credentials redacted.
        start: The index of the first token.
        stop: The index after the last token.
    """

    path: str
    start: int
    stop: int


class TokenRowsMapDataset(RowMapDataset[TokenRowSource]):
    """Training rows from flat token files of any size. It needs no index or cache.

    A row is `length + 1` consecutive tokens, split at separators and file boundaries.
    Each piece is shifted by one token, and each split costs one position of padding.
    A row has int32 `inputs`, `targets`, `inputs_segment_ids` and `inputs_positions`.
    Each pair of adjacent tokens in a document is in one row of each epoch.
    `exclude`, `mask_paths` and `max_sequences_per_bin` move no token to another row,
    so a checkpoint restores across a change of them.

    Args:
        paths: The files of `TokenDataSource`, or Megatron's `.bin` files: a path, a
            URL, a glob or a directory, or a list of those.
        length: The length of a row.
        dtype: The dtype of raw files, regardless of their suffix. Megatron's `.idx`
            beside a `.bin` file gives it.
        eos_id: The last token of each document.
        bos_id: The first token of each document. Without `eos_id`, it is also the last
            target of the previous document. With neither ID, a file is one document.
        seed: If set, each epoch has its own global shuffle and row boundaries.
        num_epochs: The number of epochs in the dataset. All have the same row count,
            and a larger value does not change the earlier rows.
        exclude: Paths, globs, directories and `FileSpan`s whose tokens become padding,
            and are not read for rows. The files must stay in `paths`.
        mask_paths: A file of one bool or uint8 per token for each token file, in the
            same order. Rows get an int32 `loss_mask` that is aligned with `targets`.
        max_sequences_per_bin: The segments of a row from this one on are merged into
            one, whose documents then attend to each other.
        storage_options: As for `MegatronDataSource`.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        length: int,
        dtype: npt.DTypeLike | None = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        seed: int | None = None,
        num_epochs: int = 1,
        exclude: Path | FileSpan | Iterable[Path | FileSpan] | None = None,
        mask_paths: Paths | None = None,
        max_sequences_per_bin: int | None = None,
        storage_options: files.StorageOptions | None = None,
    ) -> None:
        length = arguments.check_integer("length", length, maximum=MAX_LENGTH)
        if seed is not None:
            seed = arguments.check_integer("seed", seed, minimum=0)
        segment_limit = length
        if max_sequences_per_bin is not None:
            name = "max_sequences_per_bin"
            segment_limit = arguments.check_integer(name, max_sequences_per_bin)
        options = files.check_storage_options(storage_options)
        shards, heads = token_files.open_token_shards(
            "paths", paths, dtype, Separators(eos_id, bos_id), options
        )
        separators = Separators.from_arguments(eos_id, bos_id, shards[0].dtype)
        nonempty = [shard for shard in shards if len(shard)]
        if not nonempty:
            file_names = files.describe_files([shard.file.name for shard in shards])
            raise ValueError(
                f"paths is {file_names}, which holds no tokens. Pass a non-empty file."
            )
        masks = None
        if mask_paths is not None:
            masks = mask_files.open_mask_shards(mask_paths, shards, options)
            masks = [mask for mask in masks if len(mask)]
        ranges = resolve_exclusions(() if exclude is None else exclude, shards, options)
        row_options = RowOptions(ranges, masks, min(segment_limit, length))
        corpus = TokenCorpus.from_shards(
            nonempty, heads, length, separators, seed, row_options
        )
        limit = MAX_COUNT // corpus.layout.count_epoch_rows(length)
        num_epochs = arguments.check_integer("num_epochs", num_epochs, maximum=limit)
        source = TokenRowSource(corpus, num_epochs)
        super().__init__(source, RowIndexMapDataset([], source))

    def locate(self, index: int) -> list[FileSpan]:
        """Returns the file spans of `self[index]`, in order, without reading them.

        Excluded tokens are in no span.

        Args:
            index: The row index.
        """
        row_indices = self.row_view.get_source_indices([index])
        reader = self.row_view.source.reader
        spans, _ = reader.locate_rows(np.zeros(1, int), row_indices)
        paths = [spans.buffers[i].file.name for i in spans.get_buffer_indices()]
        stops = spans.start + spans.size
        return list(map(FileSpan, paths, spans.start.tolist(), stops.tolist()))

    def __str__(self) -> str:
        return "TokenRowsMapDataset"

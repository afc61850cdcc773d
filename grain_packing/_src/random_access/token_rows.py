"""Reads rows of flat token files, with no index.

A row's spans are computed in closed form, and split into pieces at their separators.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import xxhash

from grain_packing._src.core import fill, fingerprints
from grain_packing._src.core.feature_spec import LOSS_MASK, Array, FeatureSpec
from grain_packing._src.core.interfaces import Batch, Pending, Prefix
from grain_packing._src.core.lazy_buffer import submit_columns
from grain_packing._src.core.plan import Extent, Plan, compute_offsets
from grain_packing._src.core.prefetch import Deferred
from grain_packing._src.core.ragged import Ragged
from grain_packing._src.core.schema import make_schema
from grain_packing._src.io import files
from grain_packing._src.planning.token_rows import CircularTokenLayout, TokenRowPlanner
from grain_packing._src.random_access import row_source
from grain_packing._src.sources import token_files
from grain_packing._src.sources.token_files import Separators, TokenShard

_INT32 = FeatureSpec(np.dtype(np.int32))
# Checkpoints hold a digest of this sample, so its size must never change.
_SAMPLE_WINDOW_COUNT = 8
_SAMPLE_WINDOW_SIZE = 2048
_SAMPLE_HEAD_SIZE = 256


class RowOptions(NamedTuple):
    """Options that move no token to another row, and so are in no fingerprint.

    Attributes:
        excluded_ranges: `[n, 2]` starts and stops of tokens that become padding.
        mask_shards: The loss mask of each shard, or None.
        segment_limit: The segments of a row from this one on are merged.
    """

    excluded_ranges: Array
    mask_shards: list[TokenShard] | None
    segment_limit: int


class TokenCorpus(NamedTuple):
    """Non-empty token files, their row options, and a digest of a sample of tokens."""

    shards: list[TokenShard]
    row_length: int
    separators: Separators
    seed: int | None
    digest: str
    options: RowOptions

    @classmethod
    def from_shards(
        cls,
        shards: list[TokenShard],
        heads: list[Array],
        row_length: int,
        separators: Separators,
        seed: int | None,
        options: RowOptions,
    ) -> Self:
        """Samples `shards` and `heads`, their first tokens, and checks `separators`."""
        windows = token_files.sample_windows(
            shards, _SAMPLE_WINDOW_COUNT, _SAMPLE_WINDOW_SIZE
        )
        if separators.are_specified:
            _check_separators(shards, [*windows, *heads], separators)
        sizes = np.array(list(map(len, shards)))
        digest = xxhash.xxh3_64()
        for array in (sizes, *windows, *(head[:_SAMPLE_HEAD_SIZE] for head in heads)):
            digest.update(array.astype("<i8").data)
        return cls(shards, row_length, separators, seed, digest.hexdigest(), options)

    @property
    def layout(self) -> CircularTokenLayout:
        file_lengths = np.array(list(map(len, self.shards)))
        return CircularTokenLayout(
            file_lengths, self.seed, self.options.excluded_ranges
        )


class _MaskLocator:
    """Locates the masks of token spans. A corpus without mask files has only ones."""

    def __init__(self, corpora: Sequence[TokenCorpus]) -> None:
        ones = np.ones(corpora[0].row_length + 1, np.uint8)
        self._buffers: list[TokenShard | Array] = [ones]
        buffer_indices: list[int] = []
        for corpus in corpora:
            masks = corpus.options.mask_shards or []
            indices = range(len(self._buffers), len(self._buffers) + len(masks))
            buffer_indices += indices or [0] * len(corpus.shards)
            self._buffers += masks
        self._buffer_indices = np.array(buffer_indices)

    def locate_masks(self, spans: Ragged) -> Ragged:
        indices = self._buffer_indices[spans.get_buffer_indices()]
        start = np.where(indices, spans.start, 0)
        return Ragged(self._buffers, indices, start, spans.size).prune_buffers()


class TokenRowReader:
    """Reads, in one request, rows of corpora with equal row length and separators."""

    def __init__(self, corpora: Sequence[TokenCorpus]) -> None:
        length = corpora[0].row_length
        self._separators = corpora[0].separators
        self._shards = [shard for corpus in corpora for shard in corpus.shards]
        self._planner = TokenRowPlanner([corpus.layout for corpus in corpora], length)
        limits = np.array([corpus.options.segment_limit for corpus in corpora])
        self._segment_limits = limits if limits.min() < length else None
        self._masks = None
        aligned_features = {"targets": "inputs"}
        if any(corpus.options.mask_shards for corpus in corpora):
            self._masks = _MaskLocator(corpora)
            aligned_features[LOSS_MASK] = "inputs"
        schema = make_schema(
            {"inputs": length}, (), {"aligned_features": aligned_features}
        )
        self.schema = schema.add_specs(dict.fromkeys(schema.features, _INT32))

    def locate_rows(
        self, corpus_indices: Array, row_indices: Array
    ) -> tuple[Ragged, Array]:
        """Like `TokenRowPlanner.plan_spans`, with the spans over the token shards."""
        spans, first_spans = self._planner.plan_spans(corpus_indices, row_indices)
        return Ragged(self._shards, *spans), first_spans

    def submit_rows(
        self, corpus_indices: Array, row_indices: Array
    ) -> Pending[fill.FlatBatch]:
        """Submits row `row_indices[i]` of corpus `corpus_indices[i]`, both `[rows]`."""
        spans, first_spans = self.locate_rows(corpus_indices, row_indices)
        if not len(spans.size):
            return Deferred(fill.make_padding_rows, len(row_indices), self.schema)
        columns = {"tokens": spans.prune_buffers()}
        if self._masks is not None:
            columns[LOSS_MASK] = self._masks.locate_masks(spans)
        pending = submit_columns(columns)
        limits = self._segment_limits
        limits = None if limits is None else limits[corpus_indices]

        def collect_rows() -> fill.FlatBatch:
            results = pending.result()
            _check_int32(results["tokens"], spans)
            tokens = _concatenate_spans(results["tokens"])
            span_offsets = compute_offsets(spans.size)
            start, size = self._find_pieces(tokens, span_offsets)
            buffers = [tokens]
            pieces = {
                "inputs": Ragged(buffers, None, start, size),
                "targets": Ragged(buffers, None, start + 1, size),
            }
            if LOSS_MASK in results:
                mask = _concatenate_spans(results[LOSS_MASK])
                pieces[LOSS_MASK] = Ragged([mask], None, start + 1, size)
            row_starts = start.searchsorted(span_offsets[first_spans])
            extent = Extent(np.zeros_like(size), size, size)
            plan = Plan(row_starts, np.arange(len(size)), [extent])
            return fill.fill_rows(pieces, plan, self.schema, limits)

        return Deferred(collect_rows)

    def _find_pieces(self, tokens: Array, span_offsets: Array) -> tuple[Array, Array]:
        """Splits spans into documents, and returns the start and size of their inputs.

        Args:
            tokens: `[tokens]`, all spans concatenated.
            span_offsets: `[spans + 1]`, the offset of each span in `tokens`.
        """
        document_starts = self._separators.find_document_starts(tokens)
        boundaries = np.sort(np.append(span_offsets, document_starts))
        start, stop = boundaries[:-1], boundaries[1:]
        # The last token of a piece is only a target. But without `eos_id`, a BOS is
        # both the last target of one piece and the first input of the next.
        size = stop - start - 1
        if self._separators.eos_id is None:
            ends_span = span_offsets[span_offsets.searchsorted(stop)] == stop
            size = np.where(ends_span | (stop == start), size, size + 1)
        return start[size > 0], size[size > 0]


class TokenRowSource(row_source.BuiltinRowSource):
    """The rows of one corpus of flat token files."""

    signature_has_sample = True

    def __init__(self, corpus: TokenCorpus, epoch_count: int) -> None:
        self.corpus = corpus
        self.reader = TokenRowReader([corpus])
        self.epoch_count = epoch_count
        self._rows_per_epoch = corpus.layout.count_epoch_rows(corpus.row_length)

    def __repr__(self) -> str:
        order = self.get_signature().order
        return f"TokenRowsMapDataset({order}, num_epochs={self.epoch_count})"

    @property
    def row_count(self) -> int:
        return self.epoch_count * self._rows_per_epoch

    @property
    def rows_per_read(self) -> int:
        return row_source.compute_rows_per_read(self.reader.schema.row_bytes)

    @property
    def is_local(self) -> bool:
        shards = [*self.corpus.shards, *(self.corpus.options.mask_shards or ())]
        return not any(shard.is_remote for shard in shards)

    def submit_rows(self, row_indices: Array) -> Pending[Batch]:
        return self.reader.submit_rows(np.zeros_like(row_indices), row_indices)

    def make_padding_rows(self, row_count: int) -> Batch:
        return fill.make_padding_rows(row_count, self.reader.schema)

    def describe_prefix(self, stop_row: int) -> Prefix:
        corpus = self.corpus
        fields = {
            "length": corpus.row_length,
            "eos_id": corpus.separators.eos_id,
            "bos_id": corpus.separators.bos_id,
            "seed": corpus.seed,
            "file_count": len(corpus.shards),
            "token_count": sum(map(len, corpus.shards)),
            "token_digest": corpus.digest,
        }
        return Prefix(fields)

    def get_signature(self) -> fingerprints.PipelineSignature:
        _, length, (eos_id, bos_id), seed, digest, _ = self.corpus
        order = fingerprints.TOKEN_ROWS.format(
            length=length, eos_id=eos_id, bos_id=bos_id, seed=seed, digest=digest
        )
        return fingerprints.PipelineSignature(order)


def _check_separators(
    shards: list[TokenShard], sample: list[Array], separators: Separators
) -> None:
    """Rejects `separators` if they occur neither in `sample` nor in a larger one."""

    def has_separator(windows: list[Array]) -> bool:
        return any(len(separators.find_document_starts(window)) for window in windows)

    max_tokens = token_files.MAX_TOKENS_WITHOUT_SEPARATOR
    if has_separator(sample) or sum(map(len, shards)) <= max_tokens:
        return
    # Documents may be long, or each may be a whole file.
    sample = token_files.sample_windows(shards, _SAMPLE_WINDOW_COUNT, max_tokens // 2)
    first_shard = shards[0]
    edge_offsets = (0, len(first_shard) - 1)
    edges = np.concatenate([first_shard.read_tokens(i, 1) for i in edge_offsets])
    if not (has_separator(sample) or separators.are_at_edges(edges)):
        file_names = files.describe_files([shard.file.name for shard in shards])
        raise separators.make_not_found_error(
            f"A sample of {file_names}", sum(map(len, sample)), first_shard.dtype
        )


def _concatenate_spans(column: Ragged) -> Array:
    """Returns the values of `column`, with no copy if they are one read."""
    spans = column.spans.merge_adjacent()
    if len(spans.size) == 1:
        return spans.get_slices(column.buffers)[0]
    return column.gather_values(_INT32)


def _check_int32(column: Ragged, spans: Ragged) -> None:
    """Rejects tokens beyond int32 in `column`, which was read from `spans`."""
    if all(map(_INT32.can_hold_values, column.buffers)):
        return
    span_tokens = column.spans.get_slices(column.buffers)
    for shard_index, tokens in zip(spans.get_buffer_indices(), span_tokens):
        if not _INT32.can_hold_values(tokens):
            raise ValueError(
                f"The file {spans.buffers[shard_index].file.name!r} has the token "
                f"{tokens.max():,}, but rows are int32, with the maximum "
                f"{2**31 - 1:,}. Check dtype."
            )

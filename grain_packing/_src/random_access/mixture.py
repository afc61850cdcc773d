"""The rows of a staged mixture of row sources."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from grain_packing._src.core import fingerprints
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.fingerprints import PipelineSignature, RowDigests
from grain_packing._src.core.interfaces import Batch, Pending, Prefix
from grain_packing._src.core.plan import group_indices
from grain_packing._src.core.prefetch import Deferred
from grain_packing._src.planning.mixture_schedule import MixtureSchedule, Stage
from grain_packing._src.random_access import row_source
from grain_packing._src.random_access.row_merging import RowMerger
from grain_packing._src.random_access.row_source import BaseRowSource, get_row_shapes
from grain_packing._src.random_access.token_rows import TokenRowReader, TokenRowSource
from grain_packing._src.random_access.views import RowView
from grain_packing._src.sources.token_files import Separators

type _TokenViews = dict[int, RowView[TokenRowSource]]


class _TokenCorpusGroup:
    """Corpora of token rows with one reader. Read apart, they run at 0.18 of this."""

    def __init__(self, views: _TokenViews, corpus_count: int) -> None:
        self._reader = TokenRowReader([view.source.corpus for view in views.values()])
        self._member_indices = np.zeros(corpus_count, np.int64)
        self._member_indices[list(views)] = np.arange(len(views))
        self._reindexed = {k: view for k, view in views.items() if view.is_reindexed}

    def submit_rows(self, corpus_indices: Array, row_indices: Array) -> Pending[Batch]:
        """Submits row `row_indices[i]` of corpus `corpus_indices[i]`, both `[rows]`."""
        for positions in group_indices(corpus_indices) if self._reindexed else ():
            view = self._reindexed.get(corpus_indices.item(positions[0]))
            if view is not None:
                row_indices[positions] = view.get_source_indices(row_indices[positions])
        member_indices = self._member_indices[corpus_indices]
        return self._reader.submit_rows(member_indices, row_indices)


class MixtureRowSource(row_source.BuiltinRowSource):
    """Corpora are indexed in the order of their names."""

    has_stages = True

    def __init__(
        self,
        corpora: Mapping[str, BaseRowSource],
        stages: list[Stage],
        corpus_id_feature: str | None,
    ) -> None:
        self.corpus_id_feature = corpus_id_feature
        self.corpus_names = list(corpora)
        self.corpora = list(corpora.values())
        self.schedule = MixtureSchedule(stages, len(corpora))
        self._stages = stages
        self._used_corpora = sorted({k for stage in stages for k in stage.weights})
        for corpus in self._used_corpora:
            self._check_row_count(corpus)
        self._merger = RowMerger(
            {
                self.corpus_names[k]: self.corpora[k].make_padding_rows(1)
                for k in self._used_corpora
            }
        )
        self._check_id_feature()
        self._digests: dict[int, RowDigests] = {}
        self._stage_fields = self._describe_stages()
        self._pool = row_source.make_row_thread_pool()
        # A group is named by its first corpus. Any other corpus is its own group.
        self._group_indices = np.arange(len(corpora))
        self._token_groups: dict[int, _TokenCorpusGroup] = {}
        self._group_token_corpora()

    def __repr__(self) -> str:
        order = self.get_signature().order
        return f"MixtureMapDataset({self.row_count:,} rows, {order})"

    @property
    def row_count(self) -> int:
        return self.schedule.stage_starts.item(-1)

    @property
    def rows_per_read(self) -> int:
        row_bytes = row_source.count_bytes(self._merger.padding_row)
        return row_source.compute_rows_per_read(row_bytes)

    @property
    def is_local(self) -> bool:
        return all(self.corpora[corpus].is_local for corpus in self._used_corpora)

    def submit_rows(self, row_indices: Array) -> Pending[Batch]:
        corpus_indices, corpus_rows = self.schedule.locate_rows(row_indices)
        groups = group_indices(self._group_indices[corpus_indices])
        reads = [
            self._submit_group(corpus_indices[positions], corpus_rows[positions])
            for positions in groups
        ]

        def merge_reads() -> Batch:
            batches = {
                self.corpus_names[corpus_indices[positions[0]]]: read.result()
                for positions, read in zip(groups, reads)
            }
            batch = self._merger.merge_batches(batches, groups)
            return self._add_corpus_ids(batch, corpus_indices)

        return Deferred(merge_reads)

    def make_padding_rows(self, row_count: int) -> Batch:
        batch = row_source.repeat_row(self._merger.padding_row, row_count)
        return self._add_corpus_ids(batch, np.full(row_count, -1))

    def iterate_sources(self) -> Iterator[row_source.BuiltinRowSource]:
        yield self
        for corpus in self._used_corpora:
            yield from self.corpora[corpus].iterate_sources()

    def describe_prefix(self, stop_row: int) -> Prefix:
        # A subclass may claim more rows than there are.
        stop_row = min(stop_row, self.row_count)
        stage = int(self.schedule.find_stage(stop_row - 1))
        fields = dict(itertools.chain.from_iterable(self._stage_fields[: stage + 1]))
        consumed = self.schedule.count_consumed_rows(stop_row)
        return Prefix(fields, input_stops=consumed.tolist())

    def get_signature(self) -> PipelineSignature:
        digests = self.compute_row_digests(self.row_count)
        order = fingerprints.MIXTURE_ROWS.format(**digests._asdict())
        return PipelineSignature(order)

    def compute_row_digests(self, stop_row: int) -> RowDigests:
        stage = int(self.schedule.find_stage(stop_row - 1))
        if stage not in self._digests:
            self._digests[stage] = self._hash_stages(stage + 1)
        return self._digests[stage]

    def _get_named_weights(self, stage: Stage) -> dict[str, int]:
        return {self.corpus_names[k]: weight for k, weight in stage.weights.items()}

    def _describe_stages(self) -> list[list[tuple[str, Any]]]:
        """Returns the fields of each stage. Its row count decides none of its rows."""
        stage_fields: list[list[tuple[str, Any]]] = []
        previous = None
        for first_row, stage in zip(self.schedule.stage_starts.tolist(), self._stages):
            weights = self._get_named_weights(stage)
            total = sum(weights.values())
            shares = {name: float(f"{w / total:.12g}") for name, w in weights.items()}
            # The shares are rounded, and the last bit of a weight can decide a tie.
            digest = xxhash.xxh3_64_hexdigest(repr(weights).encode())
            fields: list[tuple[str, Any]] = [
                (f"stage_at_row_{first_row}", shares),
                (f"stage_at_row_{first_row}_digest", digest),
            ]
            is_continuation = len(weights) == 1 and weights == previous
            stage_fields.append([] if is_continuation else fields)
            previous = weights
        return stage_fields

    def _hash_stages(self, stage_count: int) -> RowDigests:
        """The length of the last of these stages decides no row, and is left out."""
        stages = xxhash.xxh3_64()
        used_corpora: set[int] = set()
        for first_row, stage in zip(
            self.schedule.stage_starts, self._stages[:stage_count]
        ):
            weights = self._get_named_weights(stage)
            stages.update(fingerprints.format_stage(first_row, weights).encode())
            used_corpora.update(stage.weights)
        digests = " ".join(self.corpora[k].digest for k in sorted(used_corpora))
        rows = xxhash.xxh3_64_hexdigest(digests.encode())
        return RowDigests(stages.hexdigest(), rows)

    def _submit_group(
        self, corpus_indices: Array, row_indices: Array
    ) -> Pending[Batch]:
        group = self._group_indices.item(corpus_indices[0])
        if group in self._token_groups:
            return self._token_groups[group].submit_rows(corpus_indices, row_indices)
        corpus = self.corpora[group]
        return row_source.submit_without_blocking(corpus, row_indices, self._pool)

    def _add_corpus_ids(self, batch: Batch, corpus_indices: Array) -> Batch:
        if self.corpus_id_feature is None:
            return batch
        return {**batch, self.corpus_id_feature: corpus_indices.astype(np.int32)}

    def _check_id_feature(self) -> None:
        name, row = self.corpus_id_feature, self._merger.padding_row
        if name is not None and (not isinstance(row, Mapping) or name in row):
            raise ValueError(
                f"corpus_id_feature is {name!r}, but the rows have the keys "
                f"{list(get_row_shapes(row))}. Pass a new key, for rows that are dicts."
            )

    def _check_row_count(self, corpus: int) -> None:
        required = self.schedule.consumed_before.item(-1, corpus)
        available = self.corpora[corpus].row_count
        if required <= available and available:
            return
        remedy = "Give it rows"
        if available:
            epoch_count = math.ceil(required / self.corpora[corpus].count_epoch_rows())
            remedy = (
                f"It needs {epoch_count:,} epochs: raise its num_epochs or repeat it"
            )
        raise ValueError(
            f"The stages take {required:,} rows of the corpus "
            f"{self.corpus_names[corpus]!r}, which has {available:,}. {remedy}, or "
            "lower its weight."
        )

    def _group_token_corpora(self) -> None:
        groups: dict[Separators, _TokenViews] = {}
        for corpus in self._used_corpora:
            view = self.corpora[corpus]
            if isinstance(view, RowView) and isinstance(view.source, TokenRowSource):
                groups.setdefault(view.source.corpus.separators, {})[corpus] = view
        for views in groups.values():
            self._group_indices[list(views)] = min(views)
            self._token_groups[min(views)] = _TokenCorpusGroup(views, len(self.corpora))

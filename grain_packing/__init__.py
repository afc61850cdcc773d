"""Sequence packing for Grain and JAX: every token once, exact resume."""

from grain.experimental import BOSHandling

from grain_packing import jax as jax
from grain_packing._src.core.schema import SharedOptions
from grain_packing._src.datasets.global_batch import GlobalBatchIterDataset
from grain_packing._src.datasets.indexed import (
    BinPackMapDataset,
    ConcatThenSplitMapDataset,
    Piece,
)
from grain_packing._src.datasets.mixture import MixtureMapDataset
from grain_packing._src.datasets.parquet import ParquetIterDataset
from grain_packing._src.datasets.read_path import ReadPath, read_path
from grain_packing._src.datasets.streaming import (
    BinPackIterDataset,
    ConcatThenSplitIterDataset,
)
from grain_packing._src.datasets.token_rows import FileSpan, TokenRowsMapDataset
from grain_packing._src.inspection.rendering import format_rows, plot_rows
from grain_packing._src.inspection.summary import FeatureSummary, Summary, summarize
from grain_packing._src.pack import pack
from grain_packing._src.random_access.lengths import measure_lengths
from grain_packing._src.sources.arrow import ArrowDataSource
from grain_packing._src.sources.megatron import MegatronDataSource
from grain_packing._src.sources.token_source import TokenDataSource
from grain_packing._src.transforms.targets import NextTokenTargets
from grain_packing._src.transforms.truncation import RandomTruncate, Truncate
from grain_packing._src.transforms.windows import SlidingWindows, merge_windows
from grain_packing._src.unpack import unpack

__all__ = [
    "ArrowDataSource",
    "BOSHandling",
    "BinPackIterDataset",
    "BinPackMapDataset",
    "ConcatThenSplitIterDataset",
    "ConcatThenSplitMapDataset",
    "FeatureSummary",
    "FileSpan",
    "GlobalBatchIterDataset",
    "MegatronDataSource",
    "MixtureMapDataset",
    "NextTokenTargets",
    "ParquetIterDataset",
    "Piece",
    "RandomTruncate",
    "ReadPath",
    "SharedOptions",
    "SlidingWindows",
    "Summary",
    "TokenDataSource",
    "TokenRowsMapDataset",
    "Truncate",
    "format_rows",
    "measure_lengths",
    "merge_windows",
    "pack",
    "plot_rows",
    "read_path",
    "summarize",
    "unpack",
]

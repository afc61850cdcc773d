"""Every text that is stored in, or hashed into, a checkpoint or a cache file.

Released checkpoints compare these texts, so none may ever change, whatever the classes
and fields that they once named are called now. No text holds a path, since corpora
move. `tests/checkpoint/test_released_*.py` pin them.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.schema import Schema

_SOURCE_SEPARATOR = " | "
_MAX_PLAIN_TEXT_LENGTH = 60

# Templates of `PipelineSignature.order`.
SHUFFLE = "shuffle of {length} with seed {seed}"
WINDOW_SHUFFLE = "windows of {window_size} with seed {seed}"
SLICE = "[{start}:{stop}:{step}]"
WHOLE_SLICE = "[0::1]"
MIX = "mix {weights}"
PARQUET_ROWS = "Parquet rows {start} to {stop}"
PARQUET_END = "the end"
PARQUET_SHUFFLE = " with seed {seed}, {window_size} of {digest}"
PACKED_ROWS = "packed by {plan_key}-{row_multiple}"
TOKEN_ROWS = (
    "length={length}, eos_id={eos_id}, bos_id={bos_id}, seed={seed}, tokens={digest}"
)
MIXTURE_ROWS = "stages={stages}, corpora={rows}"

# Templates of `PipelineSignature.extent`.
SOURCE_LENGTH = "{length} elements"
IDENTICAL_EPOCHS = "each epoch alike"
REPEATED_EPOCHS = "repeats {epoch_count} epochs"

# Fields of a `RowFingerprint`, besides those that each `describe_prefix` names.
OPERATIONS_FIELD = "operations"
SAMPLE_FIELD = "sample"
SKIPPED_SAMPLE = "-"

# Templates of `Prefix.operations`.
SHUFFLE_OPERATION = "shuffle(seed={seed}, row_count={size})"
WINDOW_OPERATION = "window_shuffle(seed={seed}, window_size={size})"
SLICE_OPERATION = "slice(start={start}, step={step})"
GATHER_OPERATION = "slice(indices={digest})"
REPEAT_OPERATION = "repeat(row_count={length}, stride={stride})"
UNKNOWN_OPERATION = "other"

# Templates of cache keys. Those of index maps take the map's fields in order.
WRAP_MAP = "Wrap(length={})"
SHUFFLE_MAP = "Shuffle(length={}, seed={})"
SLICE_MAP = "Slice(start={}, step={}, length={}, epoch_stride={})"
GATHER_MAP = "Pick(chosen={}, epoch_stride={})"
CONCATENATE_MAP = "Concatenation(bounds={})"
MIX_MAP = "Proportions(weights={})"
SEPARATORS = "Separators(eos_id={}, bos_id={})"
CONCAT_SPLIT_METHOD = "CutMethod(split_full_length={split_full_length}, seed={seed})"
BIN_PACK_METHOD = "BinMethod(seed={seed})"
TRUNCATION = "max_length={max_length!r}, strategy={strategy!r}, followers={groups!r}"

# The name in index files of each named tuple that they store.
INDEX_TYPE_NAMES = {
    "Epoch": "Epoch",
    "LengthSummary": "Survey",
    "ExcludedElements": "Unplaced",
    "PackingItems": "Items",
    "ItemListIndex": "ListedRows",
    "PatternIndex": "PatternRows",
    "SplitPoints": "Cuts",
    "FeatureGroups": "Tracks",
    "UniformSplitIndex": "EvenCuts",
    "ScannedSplitIndex": "WalkedCuts",
    "FullLengthSplitIndex": "WaitingCuts",
}

# Templates of a stream's `settings`, which follow the text of `format_schema`.
CONCAT_SPLIT_SETTINGS = "; split_full_length_features={split_full_length}"
BIN_PACK_SETTINGS = (
    "; num_packing_bins={bin_count}; seed={seed}; shuffle_bins={shuffle}"
    "; overlong={overlong}"
)
BIN_PACK_ORDER_SETTINGS = (
    "; keep_order={keep_order}; shuffle_bins_group_by_feature={group_by_feature}"
)


class PipelineSignature(NamedTuple):
    """The configuration of one dataset and its inputs, as known without reading.

    A sample of the data cannot distinguish two shuffles of nearly equal sizes, or one
    host's shard from the whole. So checkpoints hold a signature too.

    Attributes:
        order: What decides which element has which index, such as a seed.
        extent: What decides only where the elements end or start again.
        parents: The signatures of the datasets that it reads.
    """

    order: str = ""
    extent: str = ""
    parents: tuple["PipelineSignature", ...] = ()

    def format_order(self) -> str:
        """Returns a text that does not change when elements are appended."""
        chains = self._format_chains(with_extents=False)
        return _SOURCE_SEPARATOR.join(chain for chain, _ in itertools.groupby(chains))

    def format_all(self) -> str:
        return _SOURCE_SEPARATOR.join(self._format_chains(with_extents=True))

    def _format_chains(self, with_extents: bool) -> list[str]:
        """Returns, for each source, the operations from it up to this dataset."""
        own_texts = [self.order, self.extent] if with_extents else [self.order]
        chains = []
        for parent in self.parents:
            chains += parent._format_chains(with_extents)
        return [", ".join(filter(None, [text, *own_texts])) for text in chains or [""]]


class RowDigests(NamedTuple):
    """Identifies rows in format 1 of global batches, and in a mixture's signature.

    Attributes:
        stages: A digest of a mixture's stages up to that row, or "".
        rows: A digest of the rows' configuration and of a sample of their data.
    """

    stages: str = ""
    rows: str = ""


def get_sampled_row(position: int) -> int:
    """Returns the index of the row at `position` in a sample: 0, 1, 2, 4, 8, ..."""
    return 2**position // 2


def is_same_order(saved: str | None, current: str | None) -> bool:
    """Compares two results of `format_order`. Sources may have been appended."""
    if saved is None or current is None:
        # Without a signature, the digests of the elements alone decide.
        return True
    pairs = zip(saved.split(_SOURCE_SEPARATOR), current.split(_SOURCE_SEPARATOR))
    return all(saved_chain == current_chain for saved_chain, current_chain in pairs)


def abbreviate_text(text: str) -> str:
    """Returns a short text unchanged, and a digest of a long one."""
    if len(text) <= _MAX_PLAIN_TEXT_LENGTH:
        return text
    return xxhash.xxh3_64_hexdigest(text.encode())


def format_index_map(template: str, fields: Sequence[Any]) -> str | None:
    """Returns the cache key of an index map, or None if a field is a dataset."""
    texts = []
    for value in fields:
        if isinstance(value, np.ndarray):
            texts.append(_hash_indices(value))
        elif isinstance(value, int | tuple | range):
            texts.append(str(value))
        else:
            return None
    return template.format(*texts)


def join_cache_keys(key: str | None, parent_keys: list[str | None]) -> str | None:
    return None if None in (key, *parent_keys) else f"{key} of {parent_keys}"


def format_stage(first_row: int, weights: Mapping[str, int]) -> str:
    return f"{first_row} {weights}"


def format_schema(schema: Schema) -> str:
    """Returns the options that decide which tokens share a row."""
    features = []
    for index, name in enumerate(schema.names):
        text = f"{name}={schema.lengths[index]}"
        if index in schema.meta_indices:
            text += " meta"
        if schema.alignments[index] > 1:
            text += f" aligned to {schema.alignments[index]}"
        features.append(text)
    features.sort()
    return f"{', '.join(features)}; max_sequences_per_bin={schema.max_segments}"


def _hash_indices(indices: Array) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(indices, "<i8").data)

"""Resumes concat-then-split over an `IterDataset.mix` whose corpora or weights changed.

A replay would yield different elements. So the state also holds the parent's checkpoint
at the stream position, and identifies each corpus, which then resumes independently.
"""

import contextlib
import copy
import itertools
import json
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import grain
import jax
import numpy as np
import xxhash
from absl import logging

from grain_packing._src.checkpoint.replay_log import ReplayLog
from grain_packing._src.checkpoint.stream_state import StreamState
from grain_packing._src.core.feature_spec import FeatureValueError, to_array
from grain_packing._src.core.fingerprints import is_same_order
from grain_packing._src.core.interfaces import ColumnStream, StreamPosition
from grain_packing._src.grain_adapter import nodes, parser
from grain_packing._src.grain_adapter.nodes import DatasetNode, Operation
from grain_packing._src.grain_adapter.parent import (
    MISMATCH_CAUSES,
    ParentIterator,
    format_order,
)

# The number of leading elements that identify a corpus.
_HEAD_ELEMENT_COUNT = 3
# Format 2 hashed only this many entries of each value.
_FORMAT_2_ENTRY_COUNT = 256
# Operations allowed between the mix and the packer. Their state is their parent's, or
# holds it under "parent", as of the last element emitted.
_TRANSPARENT_OPERATIONS = nodes.UNBUFFERED_OPERATIONS | {
    Operation.FLAT_MAP,
    Operation.REPEAT,
    Operation.THREAD_PREFETCH,
}

# A corpus's name in a dict, or its index in a list.
type _CorpusKey = str | int


class _CorpusIdentity(NamedTuple):
    """Identifies a corpus. It is saved as a JSON list, so the field order is fixed.

    Attributes:
        head_digest: A digest of its first elements, or "" if they cannot be reread.
        source_digest: The same for its source, independent of seed and shard.
        order: Its `PipelineSignature.format_order()`, or None if unknown.
    """

    head_digest: str
    source_digest: str
    order: str | None

    @classmethod
    def from_node(cls, node: DatasetNode) -> Self:
        chain = [node]
        while len(chain[-1].parents) == 1:
            chain += chain[-1].parents
        datasets = [link.dataset for link in chain if _is_rereadable(link)]
        if not datasets:
            return cls("", "", format_order(node))
        source = datasets[-1]
        if isinstance(source, ColumnStream):
            source = source.make_unshuffled_copy()
        source_digest = _compute_digest(_read_head(source))
        head_digest = _compute_digest(_read_head(datasets[0]))
        return cls(head_digest, source_digest, format_order(node))

    def is_compatible_with(self, saved: Self) -> bool:
        """Returns whether the head and the order match, as far as both are known."""
        # A format 2 digest is a prefix of the current one.
        has_same_head = self.head_digest.startswith(saved.head_digest)
        return has_same_head and is_same_order(saved.order, self.order)

    def is_identical_to(self, saved: Self) -> bool:
        return bool(saved.head_digest) and self.is_compatible_with(saved)


class _SavedCorpus(NamedTuple):
    """A corpus and its iterator's state. It is also saved as a JSON list."""

    key: _CorpusKey
    identity: _CorpusIdentity
    state: Any


class MixtureResumer:
    """Saves and migrates the state of the mix that a packer reads."""

    def __init__(self, parent: ParentIterator, mix_node: DatasetNode) -> None:
        self._mix_node = mix_node
        self._identities: list[_CorpusIdentity] = []
        self._identities_json = "[]"
        self._initial_checkpoint = parent.initial_checkpoint
        node = parent.node.skip(_TRANSPARENT_OPERATIONS - {Operation.FLAT_MAP})
        self._has_flat_map = node is not mix_node

    @classmethod
    def from_parent(cls, parent: ParentIterator) -> Self | None:
        """Returns None unless `parent` reads a mix through transparent operations."""
        node = parent.node.skip(_TRANSPARENT_OPERATIONS)
        return cls(parent, node) if node.operation is Operation.STREAM_MIX else None

    def make_initial_state(self) -> dict[str, Any]:
        parent_state = pickle.loads(self._initial_checkpoint)
        return {"name": "", "corpora": "[]", "resting": "[]", "parent": parent_state}

    def make_state(
        self,
        replay_log: ReplayLog,
        position: StreamPosition,
        start_state: Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        """Returns the state at `position`. "resting" lists the inactive corpora."""
        # A flat-map's state refers to the document of the last element it emitted.
        index = position.stop_index if self._has_flat_map else position.element_index
        return {
            "name": str(self._mix_node.dataset),
            "corpora": self._identities_json,
            "resting": start_state["resting"] if start_state else "[]",
            "parent": pickle.loads(replay_log.parent_checkpoints[index]),
        }

    def has_changed(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether weights, names or indices differ, but not merely data."""
        if not saved["name"]:
            return False
        saved_keys = _list_keys(_find_mix_state(saved["parent"]))
        current_keys = _list_keys(self._make_initial_mix_state())
        if saved["name"] != str(self._mix_node.dataset) or saved_keys != current_keys:
            return True
        saved_identities = _parse_identities(saved)
        pairs = zip(saved_identities, self.identify_corpora())
        changed = [new for old, new in pairs if not new.is_compatible_with(old)]
        # A corpus that matches the saved one at a different index has been moved.
        return any(
            new.is_identical_to(old) for new in changed for old in saved_identities
        )

    def migrate_state(self, start: StreamState, verify: bool) -> StreamState:
        """Returns `start` for the current mixture, with no elements to replay."""
        position: Any = start.position
        if position.rows_done:
            raise ValueError(
                "The mixture has changed, but the state was saved among full-length "
                f"rows deferred by a partial row (rows_done={position.rows_done}, "
                "expected 0). Restore it with the saved mixture, or pack each corpus "
                "before mixing."
            )
        saved = copy.deepcopy(start.mixture)
        assert saved is not None
        mix_state = _find_mix_state(saved["parent"], restart_documents=True)
        saved_corpora = _parse_saved_corpora(mix_state, saved)
        initial_mix_state = self._make_initial_mix_state()
        identities = dict(zip(_list_keys(initial_mix_state), self.identify_corpora()))
        if verify:
            matches = _match_corpora(saved_corpora, identities)
        else:
            index_by_key = {corpus.key: i for i, corpus in enumerate(saved_corpora)}
            matches = {k: index_by_key[k] for k in identities if k in index_by_key}

        states = initial_mix_state["parents"]
        mix_state["parents"] = list(states) if isinstance(states, tuple) else states
        for key, index in matches.items():
            mix_state["parents"][key] = saved_corpora[index].state
        inactive_corpora = _list_unmatched(saved_corpora, matches)
        is_split = self._has_flat_map or position.stop_index > position.element_index
        logging.warning(
            "The mixture has changed to %s. %d of its corpora resume at their next "
            "document, and %d start at their first. %s",
            self._mix_node.dataset,
            len(matches),
            len(identities) - len(matches),
            "The partially emitted document restarts, so its first tokens are repeated."
            if is_split
            else "No token is repeated.",
        )
        return start._replace(
            parent_checkpoint=pickle.dumps(saved["parent"]),
            replay_start=position.element_index,
            skip_checkpoints={},
            digests={},
            order=None,
            mixture=saved | {"resting": json.dumps(inactive_corpora)},
        )

    def identify_corpora(self) -> list[_CorpusIdentity]:
        """Reads the head of each corpus once, so that saving a state needs no I/O."""
        if not self._identities:
            corpus_nodes = self._mix_node.parents
            self._identities = list(map(_CorpusIdentity.from_node, corpus_nodes))
            self._identities_json = json.dumps(self._identities)
        return self._identities

    def _make_initial_mix_state(self) -> Any:
        return _find_mix_state(pickle.loads(self._initial_checkpoint))


def _match_corpora(
    saved: Sequence[_SavedCorpus], current: Mapping[_CorpusKey, _CorpusIdentity]
) -> dict[_CorpusKey, int]:
    """Returns the index in `saved` of each corpus that resumes, or raises."""
    matches: dict[_CorpusKey, int] = {}
    for key, identity in current.items():
        for index, corpus in enumerate(saved):
            # Indices may have changed, so a corpus in a list is matched by identity.
            if isinstance(key, int):
                is_match = identity.is_identical_to(corpus.identity)
            else:
                is_match = corpus.key == key
            if not is_match:
                continue
            is_ambiguous = key in matches or index in matches.values()
            if is_ambiguous or not identity.is_compatible_with(corpus.identity):
                raise _make_corpus_error(key, identity, corpus)
            matches[key] = index

    # A saved corpus that was mistaken for a new one would restart and repeat its data.
    new_keys = current.keys() - matches.keys()
    for key, corpus in itertools.product(new_keys, _list_unmatched(saved, matches)):
        if _may_overlap(key, current[key], corpus):
            raise _make_corpus_error(key, current[key], corpus)
    if not matches:
        raise ValueError(
            "Checkpoint mismatch in the changed mixture: none of its corpora "
            f"{list(current)} matches a saved one of {[c.key for c in saved]}. "
            f"{MISMATCH_CAUSES} If all were replaced on purpose, pass "
            "verify_resume=False."
        )
    return matches


def _list_unmatched(
    saved: Sequence[_SavedCorpus], matches: Mapping[_CorpusKey, int]
) -> list[_SavedCorpus]:
    matched_indices = set(matches.values())
    return [corpus for i, corpus in enumerate(saved) if i not in matched_indices]


def _may_overlap(
    key: _CorpusKey, identity: _CorpusIdentity, saved: _SavedCorpus
) -> bool:
    if identity.source_digest and saved.identity.source_digest:
        return identity.source_digest == saved.identity.source_digest
    # Different names distinguish two corpora, but different indices do not.
    has_names = isinstance(key, str) and isinstance(saved.key, str)
    has_digests = bool(identity.head_digest and saved.identity.head_digest)
    return identity.is_identical_to(saved.identity) or not (has_names or has_digests)


def _make_corpus_error(
    key: _CorpusKey, identity: _CorpusIdentity, saved: _SavedCorpus
) -> ValueError:
    return ValueError(
        f"Checkpoint mismatch in the changed mixture: corpus {key!r} differs from the "
        f"saved corpus {saved.key!r}, or their match is ambiguous (saved "
        f"{saved.identity._asdict()}, current {identity._asdict()}). {MISMATCH_CAUSES} "
        "Mix a dict of corpora and keep their names. To match them by name or index "
        "regardless, pass verify_resume=False."
    )


def _is_rereadable(node: DatasetNode) -> bool:
    """Returns False for a stream that might yield its elements only once."""
    if node.operation is Operation.INTERLEAVE:
        member = parser.parse_first_member(node)
        wrappers = nodes.COPYABLE_OPERATIONS | {Operation.TO_ITER}
        return member is not None and _is_rereadable(member.skip(wrappers))
    is_restartable = isinstance(node.dataset, ColumnStream | grain.MapDataset)
    return is_restartable or node.operation is Operation.FILE_READER


def _read_head(dataset: Any) -> list[Any]:
    if isinstance(dataset, grain.MapDataset):
        return [dataset[i] for i in range(min(_HEAD_ELEMENT_COUNT, len(dataset)))]
    with contextlib.closing(dataset.__iter__()) as iterator:
        return list(itertools.islice(iterator, _HEAD_ELEMENT_COUNT))


def _compute_digest(elements: Iterable[Any]) -> str:
    """Returns a digest independent of dtype and process, or "" if nothing is hashed."""
    prefix_hash, suffix_hash = xxhash.xxh32(), xxhash.xxh32()
    has_values = False
    for element in elements:
        for value in jax.tree.leaves(element, lambda x: isinstance(x, list | tuple)):
            if isinstance(value, grain.MapDataset | grain.IterDataset):
                continue
            if isinstance(value, str | bytes | os.PathLike):
                prefix_hash.update(os.fsencode(value))
                has_values = True
                continue
            try:
                entries = to_array(value).astype(np.float64)
            except (FeatureValueError, TypeError):
                continue
            prefix_hash.update(entries[:_FORMAT_2_ENTRY_COUNT].tobytes())
            suffix_hash.update(entries[_FORMAT_2_ENTRY_COUNT:].tobytes())
            has_values = True
    return prefix_hash.hexdigest() + suffix_hash.hexdigest() if has_values else ""


def _parse_identities(saved: Mapping[str, Any]) -> list[_CorpusIdentity]:
    return [_CorpusIdentity(*fields) for fields in json.loads(saved["corpora"])]


def _parse_saved_corpora(
    mix_state: Mapping[str, Any], saved: Mapping[str, Any]
) -> list[_SavedCorpus]:
    """Returns the inactive corpora of earlier mixtures, then those of `mix_state`."""
    corpora = [
        _SavedCorpus(key, _CorpusIdentity(*fields), state)
        for key, fields, state in json.loads(saved["resting"])
    ]
    for key, identity in zip(_list_keys(mix_state), _parse_identities(saved)):
        corpora.append(_SavedCorpus(key, identity, mix_state["parents"][key]))
    return corpora


def _find_mix_state(state: Any, restart_documents: bool = False) -> Any:
    """Returns the nested state of the mix. `restart_documents` modifies `state`."""
    while "parents" not in state:
        if restart_documents and "next_index_in_buffer" in state:
            # A flat-map would skip that many parts of whichever document is now next.
            state["next_index_in_buffer"] = 0
        state = state["parent"]
    return state


def _list_keys(mix_state: Mapping[str, Any]) -> list[_CorpusKey]:
    """Returns the keys of the corpora, in the order of the dataset's `parents`."""
    states = mix_state["parents"]
    return sorted(states) if isinstance(states, Mapping) else list(range(len(states)))

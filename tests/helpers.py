"""Parent datasets, packer factories and assertions shared by the tests."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import grain
import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.checkpoint import replay_log
from grain_packing._src.streaming import block_reader
from grain_packing._src.streaming import iterator as iterator_module

ROOT = Path(__file__).parent.parent
NO_THREADS = grain.ReadOptions(0, 0)
needs_grain_19 = pytest.mark.skipif(
    not hasattr(grain.experimental, "HFIterDataset"), reason="needs Grain 0.2.19"
)


def make_map_dataset(elements):
    return grain.MapDataset.source(elements)


def make_iter_dataset(elements):
    return make_map_dataset(elements).to_iter_dataset(NO_THREADS)


class ScriptedIterDataset(grain.IterDataset):
    """Yields `elements`. An exception instance is raised once and then skipped."""

    def __init__(self, elements):
        super().__init__()
        self.elements = elements
        self.reads = 0

    def __iter__(self):
        return _ScriptedIterator(self)


class _ScriptedIterator(grain.DatasetIterator):
    def __init__(self, dataset):
        super().__init__()
        self._dataset = dataset
        # Mutated in place, like the state of some real iterators.
        self._state = {"index": 0}

    def __next__(self):
        if self._state["index"] >= len(self._dataset.elements):
            raise StopIteration
        element = self._dataset.elements[self._state["index"]]
        self._state["index"] += 1
        self._dataset.reads += 1
        if isinstance(element, BaseException):
            raise element
        return element

    def get_state(self):
        return self._state

    def set_state(self, state):
        self._state = state


class RecordingSource:
    """A random-access source that records each requested index in `reads`.

    The first read of each index in `fails_once` raises OSError.
    """

    def __init__(self, elements, fails_once=()):
        self.elements = elements
        self.fails_once = set(fails_once)
        self.reads = []

    def __len__(self):
        return len(self.elements)

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.fails_once:
            self.fails_once.remove(index)
            raise OSError("storage hiccup")
        return self.elements[index]


def to_elements(*values):
    """Returns one element per value, with the single feature "x"."""
    return [{"x": value} for value in values]


def make_documents(lengths, name="x"):
    """Returns one element per length, with unique tokens that increase from 1."""
    tokens = np.arange(1, sum(lengths) + 1, dtype=np.int32)
    slices = np.split(tokens, np.cumsum(lengths)[:-1])
    return [{name: values} for values in slices[: len(lengths)]]


def make_random_documents(count, max_length, seed=0):
    return make_documents(
        np.random.default_rng(seed).integers(1, max_length + 1, count)
    )


def concat_split(elements, length, **options):
    return gp.ConcatThenSplitIterDataset(
        _to_parent(elements), length_struct=_to_length_struct(length), **options
    )


def bin_pack(elements, length, **options):
    return gp.BinPackIterDataset(
        _to_parent(elements), length_struct=_to_length_struct(length), **options
    )


def pack_in_four_bins(elements, length, **options):
    return bin_pack(elements, length, num_packing_bins=4, **options)


parametrize_packers = pytest.mark.parametrize("pack", [concat_split, bin_pack])
parametrize_four_bin_packers = pytest.mark.parametrize(
    "pack", [concat_split, pack_in_four_bins]
)


def _to_parent(elements):
    return make_iter_dataset(elements) if isinstance(elements, list) else elements


def _to_length_struct(length):
    return length if isinstance(length, dict) else {"x": length}


def get_column(rows, key="x"):
    return [row[key].tolist() for row in rows]


def get_tokens(rows, name="x"):
    """Returns the concatenated tokens of feature `name`, without padding."""
    parts = [row[name][row[f"{name}_segment_ids"] > 0] for row in rows]
    return np.concatenate(parts).tolist() if parts else []


def to_comparable(rows):
    """Converts each array to `(dtype, list)`, so that rows compare with `==`."""
    return [{k: (str(v.dtype), v.tolist()) for k, v in row.items()} for row in rows]


def round_trip_json(state):
    return json.loads(json.dumps(state))


def restore_iterator(dataset, state):
    iterator = iter(dataset)
    iterator.set_state(round_trip_json(state))
    return iterator


def get_state_after(dataset, row_count):
    iterator = iter(dataset)
    for _ in range(row_count):
        next(iterator)
    return round_trip_json(iterator.get_state())


def read_rows_and_states(dataset):
    """Returns all rows and states. `states[i]` is the state before `rows[i]`."""
    iterator = iter(dataset)
    rows, states = [], [iterator.get_state()]
    for row in iterator:
        rows.append(row)
        states.append(iterator.get_state())
    return to_comparable(rows), states


def assert_resumes_exactly(dataset, step=1):
    """Checks a restore from every `step`-th state and from the final state."""
    rows, states = read_rows_and_states(dataset)
    for row_index in [*range(0, len(rows), step), len(rows)]:
        iterator = restore_iterator(dataset, states[row_index])
        assert iterator.get_state() == round_trip_json(states[row_index])
        assert to_comparable(iterator) == rows[row_index:]


def assert_resumes_or_rejects(dataset, step=1):
    """Checks that every `step`-th state resumes exactly or fails verification."""
    rows, states = read_rows_and_states(dataset)
    for row_index in range(0, len(states), step):
        iterator = restore_iterator(dataset, states[row_index])
        try:
            first_rows = to_comparable(itertools.islice(iterator, 1))
        except ValueError as error:
            assert "Checkpoint mismatch in the input data" in str(error)
        else:
            assert first_rows + to_comparable(iterator) == rows[row_index:]


def read_rows_and_errors(iterator):
    """Exhausts `iterator`, returning "x" for each row and the type for each error."""
    results = []
    while True:
        try:
            results.append(next(iterator)["x"].tolist())
        except StopIteration:
            return results
        except (OSError, ValueError) as error:
            results.append(ValueError if isinstance(error, ValueError) else type(error))


@contextlib.contextmanager
def patch_block_size(size):
    """Scales the block, page and checkpoint interval constants to `size`."""
    with (
        mock.patch.object(block_reader, "MAX_BLOCK_ELEMENTS", size),
        mock.patch.object(iterator_module, "_GEOMETRIC_GROWTH_THRESHOLD", size),
        mock.patch.object(iterator_module, "_MAX_PAGE_ROWS", size),
        mock.patch.object(replay_log, "PARENT_CHECKPOINT_INTERVAL", size),
        mock.patch.object(replay_log, "MIN_VERIFIED_ELEMENTS", (size + 1) // 2),
    ):
        yield


@contextlib.contextmanager
def interrupt_at_signal_check(check_index):
    """Raises KeyboardInterrupt where Python handles signals, in any module.

    That is on entering a Python function, and on returning from a C function.
    """
    checks = itertools.count()

    def raise_at_check(frame, event, argument):
        is_test_code = frame.f_code.co_filename in (__file__, contextlib.__file__)
        is_check = event in ("call", "c_return") and not is_test_code
        if is_check and next(checks) == check_index:
            raise KeyboardInterrupt

    sys.setprofile(raise_at_check)
    try:
        yield
    finally:
        sys.setprofile(None)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_python(*arguments, cwd=ROOT):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout

"""Parent errors and interrupts must not lose tokens."""

import contextlib
import itertools
import sys
from unittest import mock

import grain
import numpy as np
import pytest
from grain import experimental
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import (
    NO_THREADS,
    RecordingSource,
    ScriptedIterDataset,
    concat_split,
    get_column,
    get_tokens,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    pack_in_four_bins,
    parametrize_four_bin_packers,
    patch_block_size,
    read_rows_and_errors,
    restore_iterator,
    to_comparable,
    to_elements,
)

DOCUMENTS = make_random_documents(90, 12)


class SplitInHalf(experimental.FlatMapTransform):
    def flat_map(self, element):
        return [{"x": half} for half in np.array_split(element["x"], 2)]


def interleave_datasets(datasets):
    return experimental.InterleaveIterDataset(datasets, cycle_length=2)


# Functions that convert a `MapDataset` to an `IterDataset`.
ROOTS = {
    "default": lambda ds: ds.to_iter_dataset(),
    "no threads": lambda ds: ds.shuffle(0).to_iter_dataset(NO_THREADS),
    "mix": lambda ds: grain.IterDataset.mix(
        [ds[::2].to_iter_dataset(), ds[1::2].to_iter_dataset(NO_THREADS)]
    ),
    "interleave": lambda ds: interleave_datasets(
        [ds[i::3].to_iter_dataset() for i in range(3)]
    ),
    "interleave of map datasets": lambda ds: interleave_datasets([ds[::2], ds[1::2]]),
}
# Functions that transform an `IterDataset`.
TRANSFORMS = {
    "map": lambda ds: ds.map(dict),
    "filter": lambda ds: ds.filter(lambda element: len(element["x"]) != 3),
    "flat map": lambda ds: ds.apply(SplitInHalf()),
    "window shuffle": lambda ds: experimental.WindowShuffleIterDataset(
        ds, window_size=3, seed=0
    ),
    "prefetch": lambda ds: experimental.ThreadPrefetchIterDataset(
        ds, prefetch_buffer_size=4
    ),
    "batch": lambda ds: ds.batch(
        2,
        batch_fn=lambda pair: {"x": np.concatenate([element["x"] for element in pair])},
    ),
}


def collect_rows_and_states_with_retries(dataset):
    iterator = iter(dataset)
    rows, states, error_count = [], [iterator.get_state()], 0
    while error_count < 50:
        try:
            rows.append(next(iterator))
        except StopIteration:
            return to_comparable(rows), states, error_count
        except OSError:
            error_count += 1
            assert iterator.get_state() == states[-1]
        else:
            states.append(iterator.get_state())
    raise AssertionError("The iterator did not finish within 50 errors.")


def test_states_are_exact_after_error_upstream_of_flat_map():
    def make_dataset(data):
        return concat_split(make_iter_dataset(data).apply(SplitInHalf()), 6)

    failing_source = RecordingSource(make_documents([8] * 6), fails_once=[2])
    rows, states, error_count = collect_rows_and_states_with_retries(
        make_dataset(failing_source)
    )
    assert (rows, error_count) == (
        to_comparable(make_dataset(failing_source.elements)),
        1,
    )
    for emitted_count, state in enumerate(states):
        assert (
            to_comparable(
                restore_iterator(make_dataset(failing_source.elements), state)
            )
            == rows[emitted_count:]
        )


@settings(max_examples=40)
@given(
    st.sampled_from([concat_split, pack_in_four_bins]),
    st.sampled_from(list(ROOTS)),
    st.lists(st.sampled_from(list(TRANSFORMS)), max_size=2),
    st.sets(st.integers(0, 39), max_size=3),
    st.sets(st.integers(0, 39), max_size=1),
    st.sampled_from([2, 64]),
    st.sampled_from([None, 3]),
)
def test_random_pipelines_with_errors_emit_every_token_once(
    pack,
    root,
    transforms,
    read_error_indices,
    map_error_indices,
    elements_per_block,
    batch_size,
):
    def make_dataset(read_error_indices=(), map_error_indices=()):
        failing_tokens = {DOCUMENTS[index]["x"][0] for index in map_error_indices}

        def fail_once(element):
            if element["x"][0] in failing_tokens:
                failing_tokens.clear()
                raise OSError("transient error")
            return element

        parent = ROOTS[root](
            make_map_dataset(RecordingSource(DOCUMENTS[:40], read_error_indices))
        ).map(fail_once)
        for transform in transforms:
            parent = TRANSFORMS[transform](parent)
        rows = pack(parent, 24)
        return rows.batch(batch_size) if batch_size else rows

    with patch_block_size(elements_per_block):
        rows, states, _ = collect_rows_and_states_with_retries(
            make_dataset(read_error_indices, map_error_indices)
        )
        assert rows == to_comparable(make_dataset())
        for emitted_count in range(0, len(states), 4):
            assert (
                to_comparable(restore_iterator(make_dataset(), states[emitted_count]))
                == rows[emitted_count:]
            )


@parametrize_four_bin_packers
@pytest.mark.parametrize(
    ("root", "transform"),
    [
        *((root, "map") for root in ROOTS),
        *(("default", transform) for transform in TRANSFORMS),
    ],
)
def test_persistent_error_never_becomes_stop_iteration(pack, root, transform):
    def read_element(index):
        if index == 50:
            raise OSError("corrupt")
        return DOCUMENTS[index]

    iterator = iter(
        pack(
            TRANSFORMS[transform](
                ROOTS[root](make_map_dataset(range(90)).map(read_element))
            ),
            32,
        )
    )
    for _ in range(4):
        with pytest.raises(OSError, match="corrupt"):
            list(iterator)


def test_error_is_not_skipped_when_parent_does_not_advance():
    parent = ScriptedIterDataset(to_elements([1]))
    iterator = iter(concat_split(parent, 2))
    with mock.patch.object(type(iter(parent)), "__next__", side_effect=OSError):
        with pytest.raises(OSError):
            next(iterator)
        with pytest.raises(OSError, match="retried element 0 and cannot skip"):
            next(iterator)
    assert next(iterator)["x"].tolist() == [1, 0]


@pytest.mark.parametrize("read_options", [NO_THREADS, None])
def test_skips_elements_on_which_map_always_raises(read_options):
    def parse_element(element):
        if element["x"][0] in (2, 3, 6):
            raise OSError("corrupt")
        return element

    parent = make_map_dataset(to_elements(*([n] for n in range(1, 7)))).to_iter_dataset(
        read_options
    )
    outcomes = read_rows_and_errors(iter(concat_split(parent.map(parse_element), 2)))
    assert outcomes == [OSError, OSError, [1, 4], OSError, [5, 0]]


def test_map_dataset_retries_only_failed_read():
    recording = RecordingSource(DOCUMENTS, fails_once=[70])
    read_rows_and_errors(iter(concat_split(make_iter_dataset(recording).map(dict), 32)))
    assert len(recording.reads) == len(DOCUMENTS) + 1


def test_nondeterministic_parent_keeps_raising_after_read_error():
    call_counter = itertools.count()
    recording = RecordingSource(DOCUMENTS, fails_once=[70])
    parent = (
        make_iter_dataset(recording)
        .map(lambda element: {"x": element["x"] + next(call_counter)})
        .apply(SplitInHalf())
    )
    iterator = iter(concat_split(parent, 32))
    with pytest.raises(OSError):
        list(iterator)
    for _ in range(2):
        with pytest.raises(ValueError, match="cannot resume"):
            next(iterator)


@pytest.mark.parametrize("options", [{}, {"batch_fn": lambda rows: rows[0]}])
def test_batch_loses_no_row_on_error(options):
    def make_batches(data):
        return concat_split(make_iter_dataset(data), 8).batch(5, **options)

    outcomes = read_rows_and_errors(
        iter(make_batches(RecordingSource(DOCUMENTS, fails_once=[9, 40])))
    )
    assert outcomes.count(OSError) == 2
    assert [outcome for outcome in outcomes if outcome is not OSError] == get_column(
        make_batches(DOCUMENTS)
    )


def test_error_does_not_end_dtype_inference():
    elements = [{"x": [1], "w": weights} for weights in ([], [], [], [0.5])]
    dataset = concat_split(
        make_iter_dataset(RecordingSource(elements, [2])), {"x": 1, "w": 1}
    )
    rows, _, error_count = collect_rows_and_states_with_retries(dataset)
    assert (rows, error_count) == (
        to_comparable(concat_split(elements, {"x": 1, "w": 1})),
        1,
    )


@contextlib.contextmanager
def interrupt_at_line(line_count):
    """Raises KeyboardInterrupt after `line_count` lines of grain_packing or helpers."""
    line_counter = itertools.count()

    def trace_line(frame, event, argument):
        is_interruptible = frame.f_code.co_name not in ("close", "__del__", "log")
        filename = frame.f_code.co_filename
        if not (
            is_interruptible
            and ("grain_packing" in filename or filename.endswith("helpers.py"))
        ):
            return None
        if event == "line" and next(line_counter) == line_count:
            raise KeyboardInterrupt
        return trace_line

    sys.settrace(trace_line)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@parametrize_four_bin_packers
@pytest.mark.parametrize("make_parent", [ScriptedIterDataset, make_map_dataset])
def test_interrupt_anywhere_in_next_loses_no_token(pack, make_parent):
    dataset = pack(make_parent(DOCUMENTS[:14]), 16)
    expected = get_tokens(list(dataset))
    line_counts = range(0, 10**6, 7)
    for line_count in line_counts:
        iterator, rows = iter(dataset), []
        try:
            with interrupt_at_line(line_count):
                rows.extend(iterator)
        except KeyboardInterrupt:
            rows.extend(iterator)
            assert get_tokens(rows) == expected
        else:
            if line_count > 2000:
                break
    assert line_count > 2000


def test_interrupt_while_returning_row_loses_no_token():
    dataset = concat_split(to_elements([1, 2, 3, 4, 5, 6]), 2)
    for line_count in range(30):
        iterator = iter(dataset)
        rows = [next(iterator)]
        with contextlib.suppress(KeyboardInterrupt), interrupt_at_line(line_count):
            rows.append(next(iterator))
        assert get_column([*rows, *iterator]) == get_column(dataset)

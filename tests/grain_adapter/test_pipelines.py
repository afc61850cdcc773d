"""The streaming packers composed with Grain's other transformations."""

import itertools
import pickle
import subprocess
import sys
import threading
import time

import grain
import numpy as np
import pytest
from grain import experimental

import grain_packing as gp
from tests.helpers import (
    NO_THREADS,
    ROOT,
    RecordingSource,
    ScriptedIterDataset,
    assert_resumes_exactly,
    concat_split,
    get_column,
    get_tokens,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    pack_in_four_bins,
    parametrize_four_bin_packers,
    read_rows_and_errors,
    read_rows_and_states,
    restore_iterator,
    to_comparable,
    to_elements,
)

DOCUMENTS = make_random_documents(150, 12)
ALL_TOKENS = [token for element in DOCUMENTS for token in element["x"].tolist()]


class AppendNegatedElement(experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, element):
        return [element, {"x": -element["x"]}]


def add_random_offset(element, rng):
    return {"x": element["x"] + np.int32(rng.integers(100))}


def is_short(element):
    return len(element["x"]) < 8


PARENT_FACTORIES = {
    "map dataset": lambda: make_map_dataset(DOCUMENTS),
    "shuffled": lambda: (
        make_map_dataset(DOCUMENTS).shuffle(1).repeat(2).to_iter_dataset()
    ),
    "map dataset filter": lambda: (
        make_map_dataset(DOCUMENTS).filter(is_short).to_iter_dataset()
    ),
    "iter dataset filter": lambda: make_iter_dataset(DOCUMENTS).filter(is_short),
    "map dataset random_map": lambda: (
        make_map_dataset(DOCUMENTS)
        .random_map(add_random_offset, seed=1)
        .to_iter_dataset()
    ),
    "iter dataset random_map": lambda: (
        make_map_dataset(DOCUMENTS)
        .to_iter_dataset()
        .random_map(add_random_offset, seed=1)
    ),
    "small prefetch buffer": lambda: make_map_dataset(DOCUMENTS).to_iter_dataset(
        grain.ReadOptions(3, 3)
    ),
    "map dataset mix": lambda: grain.MapDataset.mix(
        [make_map_dataset(DOCUMENTS[:70]), make_map_dataset(DOCUMENTS[70:])]
    ),
    "iter dataset mix": lambda: grain.IterDataset.mix(
        {
            "a": make_iter_dataset(DOCUMENTS[:70]),
            "b": make_iter_dataset(DOCUMENTS[70:]),
        },
        {"a": 1, "b": 2},
    ),
    "interleaved": lambda: experimental.InterleaveIterDataset(
        [
            make_iter_dataset(DOCUMENTS[start:stop])
            for start, stop in [(0, 5), (5, 90), (90, 100), (100, 150)]
        ],
        cycle_length=3,
    ),
    "window-shuffled": lambda: experimental.WindowShuffleIterDataset(
        make_iter_dataset(DOCUMENTS), window_size=16, seed=2
    ),
    "flat-mapped": lambda: make_iter_dataset(DOCUMENTS[:64]).apply(
        AppendNegatedElement()
    ),
    "iter dataset repeat": lambda: experimental.RepeatIterDataset(
        make_iter_dataset(DOCUMENTS[:50]), 3
    ),
    "thread prefetch": lambda: experimental.ThreadPrefetchIterDataset(
        make_iter_dataset(DOCUMENTS), prefetch_buffer_size=3
    ),
    "packed": lambda: concat_split(DOCUMENTS, 5).map(lambda row: {"x": row["x"]}),
}


@parametrize_four_bin_packers
@pytest.mark.parametrize("parent_name", PARENT_FACTORIES)
def test_packs_and_resumes_with_each_parent(pack, parent_name):
    dataset = pack(PARENT_FACTORIES[parent_name](), 32)
    assert to_comparable(dataset) == to_comparable(
        pack(ScriptedIterDataset(list(PARENT_FACTORIES[parent_name]())), 32)
    )
    assert_resumes_exactly(dataset, step=4)


@parametrize_four_bin_packers
@pytest.mark.parametrize("parent_name", PARENT_FACTORIES)
def test_rewound_iterator_saves_correct_states(pack, parent_name):
    dataset = pack(PARENT_FACTORIES[parent_name](), 32)
    rows, states = read_rows_and_states(dataset)
    iterator = iter(dataset)
    list(iterator)
    for start_row in (len(rows), 2, 2, 0):
        iterator.set_state(states[start_row])
        middle_row = (start_row + len(rows)) // 2
        assert (
            to_comparable(itertools.islice(iterator, middle_row - start_row))
            == rows[start_row:middle_row]
        )
        assert (
            to_comparable(restore_iterator(dataset, iterator.get_state()))
            == rows[middle_row:]
        )
        assert to_comparable(iterator) == rows[middle_row:]


@parametrize_four_bin_packers
def test_passes_grain_checkpoint_check(pack):
    experimental.assert_equal_output_after_checkpoint(pack(DOCUMENTS, 32))


@parametrize_four_bin_packers
def test_supports_downstream_batch_map_prefetch_and_repeat(pack):
    rows = get_column(pack(DOCUMENTS, 16))
    dataset = experimental.RepeatIterDataset(
        pack(make_map_dataset(DOCUMENTS), 16), 2
    ).batch(1)
    dataset = experimental.ThreadPrefetchIterDataset(
        dataset.map(lambda batch: {"x": batch["x"][0]}), prefetch_buffer_size=4
    )
    assert get_column(dataset) == rows * 2
    assert_resumes_exactly(dataset, step=25)


@pytest.mark.parametrize(
    ("pack", "sequential"), [(concat_split, False), (pack_in_four_bins, True)]
)
def test_workers_emit_each_token_once_and_resume(pack, sequential):
    dataset = pack(make_map_dataset(DOCUMENTS).shuffle(0), 16).mp_prefetch(
        grain.MultiprocessingOptions(num_workers=2), sequential_slice=sequential
    )
    iterator = iter(dataset)
    first_rows = list(itertools.islice(iterator, 21))
    state = iterator.get_state()
    remaining_rows = list(iterator)
    assert sorted(get_tokens(first_rows + remaining_rows)) == ALL_TOKENS
    assert to_comparable(restore_iterator(dataset, state)) == to_comparable(
        remaining_rows
    )


@parametrize_four_bin_packers
def test_pickles_before_and_after_iteration(pack):
    dataset = pack(DOCUMENTS, 16)
    unpickled = pickle.loads(pickle.dumps(dataset))
    assert (
        to_comparable(dataset)
        == to_comparable(unpickled)
        == to_comparable(pickle.loads(pickle.dumps(dataset)))
    )


@pytest.mark.parametrize(
    "make_parent",
    [
        make_iter_dataset,
        make_map_dataset,
        lambda data: make_map_dataset(data).to_iter_dataset().map(dict),
    ],
)
def test_transient_read_error_loses_no_elements(make_parent):
    data = RecordingSource(to_elements([1], [2], [3], [4], [5]), fails_once=[2])
    results = read_rows_and_errors(iter(concat_split(make_parent(data), 4)))
    assert results == [OSError, [1, 2, 3, 4], [5, 0, 0, 0]]


@pytest.mark.parametrize("make_parent", [make_iter_dataset, make_map_dataset])
def test_emits_preceding_rows_before_parent_error(make_parent):
    data = RecordingSource(
        to_elements(*([i] for i in range(3000))), fails_once=[2000, 2001, 2700]
    )
    results = read_rows_and_errors(iter(concat_split(make_parent(data), 2)))
    rows = [[i, i + 1] for i in range(0, 3000, 2)]
    assert results == [
        *(*rows[:1000], OSError, OSError),
        *(*rows[1000:1350], OSError),
        *rows[1350:],
    ]


def test_state_saved_before_error_does_not_skip_error():
    elements = [*to_elements([1, 2]), OSError(), *to_elements([3, 4])]
    iterator = iter(concat_split(ScriptedIterDataset(elements), 2))
    next(iterator)
    resumed = restore_iterator(
        concat_split(ScriptedIterDataset(elements), 2), iterator.get_state()
    )
    assert read_rows_and_errors(resumed) == [OSError, [3, 4]]


@parametrize_four_bin_packers
def test_resumes_exactly_when_failed_read_succeeds_on_replay(pack):
    iterator = iter(
        pack(ScriptedIterDataset([*DOCUMENTS[:70], OSError(), *DOCUMENTS[71:]]), 32)
    )
    with pytest.raises(OSError):
        list(iterator)
    next(iterator)
    resumed = restore_iterator(
        pack(ScriptedIterDataset(DOCUMENTS), 32), iterator.get_state()
    )
    assert to_comparable(resumed) == to_comparable(iterator)


def test_stop_iteration_from_map_dataset_raises_runtime_error():
    parent = make_map_dataset(DOCUMENTS).map(lambda element: next(iter(())))
    with pytest.raises(RuntimeError, match="element 0 raised StopIteration"):
        list(concat_split(parent, 4))


def test_first_row_reads_one_element():
    data = RecordingSource(to_elements([1, 2]) * 5000)
    next(iter(concat_split(make_iter_dataset(data), 2)))
    assert len(data.reads) == 1


def test_start_prefetch_reads_before_next():
    has_read = threading.Event()
    parent = make_map_dataset(DOCUMENTS).map(lambda element: has_read.set() or element)
    iterator = iter(concat_split(parent, 16))
    assert not has_read.is_set()
    iterator.start_prefetch()
    assert has_read.wait(30)
    assert get_tokens(list(iterator)) == ALL_TOKENS


def test_close_stops_threads_and_preserves_state():
    reading_threads = set()

    def read_slowly(element):
        reading_threads.add(threading.current_thread())
        time.sleep(0.002)
        return element

    parent = make_map_dataset(DOCUMENTS).repeat().map(read_slowly)
    iterator = iter(concat_split(parent, 4))
    for _ in range(20):
        next(iterator)
    state = iterator.get_state()
    threads = reading_threads - {threading.current_thread()}
    iterator.close()
    assert iterator.get_state() == state
    with pytest.raises(ValueError, match="closed"):
        next(iterator)
    for thread in threads:
        thread.join(30)
    assert threads
    assert not any(thread.is_alive() for thread in threads)


UNCLOSED_ITERATOR_SCRIPT = """
from tests.helpers import bin_pack, make_random_documents, make_map_dataset
parent = make_map_dataset(make_random_documents(99, 20)).repeat().map(dict)
rows = iter(bin_pack(parent, 16, overlong="drop").batch(2))
next(rows)
"""


def test_unclosed_iterator_logs_dropped_tokens_at_exit_without_traceback():
    process = subprocess.run(
        [sys.executable, "-c", UNCLOSED_ITERATOR_SCRIPT],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in process.stderr
    assert process.stderr.count("overlong='drop' has lost") == 2


@pytest.mark.parametrize("read_options", [NO_THREADS, None])
@pytest.mark.parametrize(("kept_count", "expect_error"), [(1400, True), (1600, False)])
def test_filter_threshold_is_enforced(read_options, kept_count, expect_error):
    parent = grain.MapDataset.range(2000).filter(lambda i: i < kept_count)
    parent = parent.map(lambda i: {"x": i}).to_iter_dataset(
        read_options or grain.ReadOptions()
    )
    options = experimental.DatasetOptions(filter_raise_threshold_ratio=0.5)
    dataset = experimental.WithOptionsIterDataset(concat_split(parent, 8), options)
    if expect_error:
        with pytest.raises(ValueError, match=r"skipped 60\.00 %"):
            list(dataset)
    else:
        assert get_tokens(list(dataset)) == list(range(kept_count))


@parametrize_four_bin_packers
def test_debug_statistics_cover_whole_pipeline(pack):
    options = experimental.DatasetOptions(
        execution_tracking_mode=experimental.ExecutionTrackingMode.STAGE_TIMING
    )
    dataset = pack(make_map_dataset(DOCUMENTS), 16)
    iterator = iter(experimental.WithOptionsIterDataset(dataset, options))
    rows = list(iterator)
    iterator._stats.report()
    packer_stats, prefetch_stats, source_stats = (
        iterator._stats._get_execution_summary().nodes[i] for i in range(3)
    )
    assert to_comparable(rows) == to_comparable(dataset)
    assert packer_stats.name == str(dataset)
    assert packer_stats.num_produced_elements == len(rows)
    assert packer_stats.total_processing_time_ns > 0
    assert "x_segment_ids" in packer_stats.output_spec
    assert prefetch_stats.is_prefetch
    assert (
        prefetch_stats.num_produced_elements
        == source_stats.num_produced_elements
        == len(DOCUMENTS)
    )
    assert_resumes_exactly(
        experimental.WithOptionsIterDataset(dataset, options), step=10
    )


class IndexToExample(grain.transforms.Map):
    def map(self, index):
        return {"t": np.ones((3, 2), np.int16), "w": np.ones(3, bool), "id": index}

    def output_spec(self, spec):
        return {
            "t": experimental.ShapeDtypeStruct((None, 2), np.int16),
            "w": experimental.ShapeDtypeStruct((None,), bool),
            "id": spec,
        }


@parametrize_four_bin_packers
@pytest.mark.parametrize("batch_size", [None, 2])
def test_element_spec_matches_rows(pack, batch_size):
    parent = grain.MapDataset.range(9).map(IndexToExample())
    parent = parent.map(gp.Truncate("t", max_length=3, aligned_features=["w"]))
    dataset = pack(
        parent.map(gp.NextTokenTargets("t", loss_mask="w")),
        {"inputs": 8, "id": 4},
        meta_features=["id"],
        aligned_features={"targets": "inputs", "w": "inputs"},
    )
    if batch_size:
        dataset = dataset.batch(batch_size, drop_remainder=True)
    spec = experimental.get_element_spec(dataset)
    assert {k: (v.shape, v.dtype) for k, v in next(iter(dataset)).items()} == {
        k: (v.shape, np.dtype(v.dtype)) for k, v in spec.items()
    }


def test_str_contains_class_name_and_length_struct():
    dataset = concat_split(DOCUMENTS, 4)
    assert str(dataset) == "ConcatThenSplitIterDataset(length_struct={'x': 4})"
    assert str(iter(dataset)) == str(dataset)

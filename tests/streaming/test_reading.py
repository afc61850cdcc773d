"""Memory use, read-ahead and threading. Assertions use counts, never elapsed time."""

import itertools
import threading
import time
import tracemalloc
import types
from unittest import mock

import grain
import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.grain_adapter.thread_pool import ThreadCountController
from grain_packing._src.planning.concat_split import ConcatSplitPlanner
from grain_packing._src.streaming import element_collector
from tests.helpers import (
    NO_THREADS,
    RecordingSource,
    ScriptedIterDataset,
    bin_pack,
    concat_split,
    get_tokens,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    parametrize_packers,
    patch_block_size,
    run_python,
    to_comparable,
    to_elements,
)

DOCUMENTS = make_random_documents(150, 12)


@pytest.fixture
def clock():
    """A fake `time.perf_counter`, so that block sizes do not depend on CPU speed."""
    clock = types.SimpleNamespace(seconds=0.0)
    with mock.patch.object(time, "perf_counter", lambda: clock.seconds):
        yield clock


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@parametrize_packers
@pytest.mark.parametrize("buffer_type", ["array", "list", "matrix"])
def test_rows_are_correct_when_parent_reuses_output_buffer(pack, buffer_type):
    buffers = {"array": np.zeros(4, int), "list": [0] * 4, "matrix": np.zeros((4, 1))}
    element = {"x": buffers[buffer_type]}

    def overwrite_buffer(index):
        element["x"][:] = [index] * 4 if buffer_type == "list" else index
        return element

    rows = list(pack(make_iter_dataset(range(1, 200)).map(overwrite_buffer), 8))
    assert sorted(np.ravel(get_tokens(rows))) == sorted([*range(1, 200)] * 4)


FILE_LIMIT_SCRIPT = """
import resource, sys, grain, numpy as np, grain_packing as gp
from absl import flags
flags.FLAGS.mark_as_parsed()
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
np.ones(3, np.int32).tofile(path := sys.argv[1])
mapped = grain.MapDataset.range(2500).map(lambda _: {"x": np.memmap(path, "i4", "r")})
elements = [{"x": np.ones(3, np.int32)}] * 2500
in_memory = grain.MapDataset.source(elements).to_iter_dataset()
shared = in_memory.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))
options = {"length_struct": {"x": 4096}}
for parent in mapped, shared:
    print(sum(row["x"].sum() for row in gp.BinPackIterDataset(parent, **options)))
rows = gp.BinPackMapDataset(mapped, lengths=[3] * 2500, **options)
print(rows.batch(2)[0]["x"].sum())
"""


def test_releases_elements_that_hold_file_descriptors(tmp_path):
    assert (
        run_python("-c", FILE_LIMIT_SCRIPT, tmp_path / "tokens").split() == ["7500"] * 3
    )


@pytest.mark.parametrize("read_options", [NO_THREADS, None])
def test_memory_is_bounded_during_dtype_inference_of_rare_feature(read_options):
    def make_document(index):
        return {"x": np.ones(100_000, np.int32), "w": []}

    parent = (
        make_map_dataset(range(5000)).map(make_document).to_iter_dataset(read_options)
    )
    rows = iter(concat_split(parent, {"x": 2048, "w": 8}))
    assert measure_peak_bytes(lambda: next(rows)) < 64e6


@pytest.mark.parametrize("has_latency", [False, True])
def test_memory_is_bounded_when_document_size_increases(has_latency):
    def make_document(index):
        if has_latency and index % 50 == 0:
            time.sleep(0.02)
        return {"x": np.ones(1 if index < 2000 else 100_000, np.int32)}

    # Raise the time limit per block read, so that only the byte limit applies.
    with mock.patch.object(element_collector, "MAX_READ_SECONDS", 99):
        rows = iter(
            concat_split(make_map_dataset(range(9000)).map(make_document), 4096)
        )
        assert (
            measure_peak_bytes(lambda: (next(rows), time.sleep(0.5 * has_latency)))
            < 64e6
        )
        assert sum(1 for _ in itertools.islice(rows, 1500)) == 1500


def test_memory_is_bounded_when_column_size_increases():
    elements = to_elements([1]) * 1000 + to_elements([1] * 20_000) * 4000
    rows = iter(concat_split(elements, 4096))
    assert measure_peak_bytes(lambda: next(rows)) < 64e6


def test_releases_truncated_tokens():
    parent = make_iter_dataset(range(3000)).map(
        lambda _: {"x": np.ones(30_000, np.int32)}
    )
    rows = iter(bin_pack(parent, 8, overlong="truncate", num_packing_bins=2000))
    assert measure_peak_bytes(lambda: next(rows)) < 64e6


@parametrize_packers
def test_memory_does_not_grow_with_position(pack, clock):
    def measure_max_allocated_bytes(row_count):
        """Takes the maximum, since memory use varies within each block."""
        allocated_bytes = []
        for _ in range(row_count // 64):
            assert len(list(itertools.islice(rows, 64))) == 64
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        return max(allocated_bytes)

    rows = iter(
        pack(
            make_map_dataset(to_elements([1] * 4)).repeat().to_iter_dataset(NO_THREADS),
            400,
        )
    )
    tracemalloc.start()
    try:
        early_bytes = measure_max_allocated_bytes(768)
        late_bytes = measure_max_allocated_bytes(768)
    finally:
        tracemalloc.stop()
    assert late_bytes < early_bytes + 100_000


@parametrize_packers
def test_releases_old_parent_checkpoints(pack, clock):
    rows = iter(pack(ScriptedIterDataset(to_elements([1]) * 32_000), 8))
    assert len(list(itertools.islice(rows, 3000))) == 3000
    assert len(rows._producer.reader.replay_log.parent_checkpoints) < 100


def test_read_ahead_is_about_one_million_tokens(clock):
    parent = ScriptedIterDataset(to_elements(np.ones(4096, np.uint8)) * 3000)
    rows = concat_split(parent, 4096)
    assert 200 < max(parent.reads - row_index for row_index, _ in enumerate(rows)) < 300


def test_parent_is_checkpointed_periodically_and_never_restored():
    parent = ScriptedIterDataset(to_elements([1]) * 6400)
    iterator_type = type(iter(parent))
    with (
        mock.patch.object(
            iterator_type, "get_state", autospec=True, return_value={}
        ) as get_state,
        mock.patch.object(iterator_type, "set_state", autospec=True) as set_state,
    ):
        list(concat_split(parent, 8))
    assert (get_state.call_count, set_state.call_count) == (102, 0)


def test_restore_closes_replaced_parent_iterator():
    parent = ScriptedIterDataset(DOCUMENTS)
    rows = iter(concat_split(parent, 8))
    with mock.patch.object(type(rows._parents[0]), "close", autospec=True) as close:
        replaced = rows._parents[0]
        rows.set_state(rows.get_state())
    assert mock.call(replaced) in close.call_args_list


def test_multi_block_row_is_not_replanned_per_block(clock):
    rows = concat_split(make_map_dataset(to_elements([1])).repeat(), 2**17)
    spy = mock.patch.object(
        ConcatSplitPlanner,
        "plan_rows",
        autospec=True,
        side_effect=ConcatSplitPlanner.plan_rows,
    )
    with patch_block_size(1024), spy as plan_rows:
        assert next(iter(rows))["x"].sum() == 2**17
    assert plan_rows.call_count < 32


def test_slow_read_ends_block(clock):
    def read_element(index):
        read_indices.append(index)
        if index >= 3000:
            clock.seconds += 0.06
        return {"x": [index]}

    read_indices = []
    rows = iter(concat_split(make_iter_dataset(range(9000)).map(read_element), 1))
    assert get_tokens(list(itertools.islice(rows, 3002)))[-1] == 3001
    assert max(read_indices) == 3001


def test_source_reads_bypass_grain_instrumentation():
    parent = (
        make_map_dataset(RecordingSource(DOCUMENTS)).shuffle(0).filter(bool).map(dict)
    )
    expected = to_comparable(concat_split(parent, 16))
    with mock.patch.object(
        type(make_map_dataset([])), "__getitem__", side_effect=AssertionError
    ):
        assert (
            to_comparable(concat_split(parent.to_iter_dataset().map(dict), 16))
            == expected
        )


def test_thread_count_and_buffer_size_respect_read_options():
    caller = threading.current_thread()
    threads, thread_counts, read_ahead_counts = set(), [], []
    recording = RecordingSource(make_random_documents(400, 3))

    def record_thread(element):
        threads.add(threading.current_thread())
        thread_counts.append(len(threads - {caller}))
        time.sleep(0.002)
        threads.remove(threading.current_thread())
        return element

    def record_read_ahead(index, element):
        read_ahead_counts.append(len(recording.reads) - index - 1)
        time.sleep(0.1 if index == 200 else 0)
        return element

    parent = (
        make_map_dataset(recording)
        .map(record_thread)
        .to_iter_dataset(grain.ReadOptions(3, 40))
    )
    list(concat_split(parent.map_with_index(record_read_ahead), 64))
    assert sorted(recording.reads) == list(range(400))
    assert max(thread_counts) == 3
    assert 6 < max(read_ahead_counts) <= 40


def test_slow_reads_run_concurrently():
    barrier = threading.Barrier(4, timeout=30)

    def wait_at_barrier(element):
        barrier.wait()
        return element

    parent = make_map_dataset(DOCUMENTS[:4]).map(wait_at_barrier)
    rows = concat_split(parent.to_iter_dataset(grain.ReadOptions(4, 8)), 64)
    assert get_tokens(list(rows)) == [
        token for element in DOCUMENTS[:4] for token in element["x"]
    ]


def test_starts_threads_when_read_latency_increases():
    thread_by_index = {}

    def read_element(index):
        thread_by_index[index] = threading.current_thread()
        if index >= 5000:
            time.sleep(0.06)
        return {"x": [index]}

    rows = list(concat_split(make_map_dataset(range(5040)).map(read_element), 4))
    assert get_tokens(rows) == list(range(5040))
    caller_thread_indices = {
        i for i in thread_by_index if thread_by_index[i] is threading.current_thread()
    }
    assert len(caller_thread_indices) > 2500
    assert len(caller_thread_indices & set(range(5000, 5040))) <= 2


@pytest.mark.parametrize(
    ("cpu_seconds", "wait_seconds", "min_threads", "max_threads"),
    [(5e-4, 0, 0, 0), (1e-6, 0, 0, 0), (1e-5, 0.02, 16, 16), (1e-3, 4e-3, 2, 5)],
)
@pytest.mark.parametrize("initial_threads", [0, 16])
def test_thread_count_adapts_to_wait_time(
    cpu_seconds, wait_seconds, min_threads, max_threads, initial_threads
):
    controller, steady_state_counts = ThreadCountController(16, initial_threads), []
    for read_index in range(2000):
        # Under the GIL, each thread also waits while the others compute.
        controller.record_read(
            max(cpu_seconds + wait_seconds, cpu_seconds * controller.target),
            cpu_seconds,
        )
        if read_index > 1000:
            steady_state_counts.append(controller.target)
    assert (
        min_threads
        <= min(steady_state_counts)
        <= max(steady_state_counts)
        <= max_threads
    )


def test_thread_count_does_not_increase_while_scaling_down():
    controller, thread_counts = ThreadCountController(16, 16), [16] * 64
    controller.is_measured = True
    for _ in range(1000):
        # Threads from the previous measurement window still contend for the GIL.
        controller.record_read(4e-5 * max(1, *thread_counts[-65:]), 4e-5)
        thread_counts.append(controller.target)
    assert thread_counts == sorted(thread_counts, reverse=True)
    assert thread_counts[-1] == 0


def test_cpu_bound_parent_gets_no_threads_after_first_measurement():
    controller = ThreadCountController(16, 16)
    while not controller.is_measured:
        controller.record_read(16e-4, 1e-4)
    assert controller.target == 0


class UninitializedMapDataset(grain.MapDataset):
    def __init__(self):
        pass

    def __len__(self):
        return len(DOCUMENTS)

    def __getitem__(self, index):
        return DOCUMENTS[index]


@parametrize_packers
def test_supports_dataset_that_skips_base_constructor(pack):
    assert to_comparable(pack(UninitializedMapDataset(), 16)) == to_comparable(
        pack(UninitializedMapDataset().map(dict), 16)
    )
    assert to_comparable(pack(UninitializedMapDataset(), 16)) == to_comparable(
        pack(DOCUMENTS, 16)
    )
    lengths = gp.measure_lengths(UninitializedMapDataset(), "x")
    rows = gp.ConcatThenSplitMapDataset(
        UninitializedMapDataset(), lengths=lengths, length_struct={"x": 16}
    )
    assert to_comparable(rows) == to_comparable(concat_split(DOCUMENTS, 16))


IMPORT_SCRIPT = """
import threading, tracemalloc, grain, jax, tqdm, xxhash
baseline = threading.active_count()
tracemalloc.start()
import grain_packing, sys
print(tracemalloc.get_traced_memory()[1] < 2**23, threading.active_count() == baseline)
print("pyarrow" in sys.modules)
"""


def test_import_has_no_side_effects():
    assert run_python("-c", IMPORT_SCRIPT).split() == ["True", "True", "False"]

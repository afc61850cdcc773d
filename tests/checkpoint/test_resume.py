"""A restore either resumes exactly or raises an error."""

import itertools
import sys
import threading

import datasets
import grain
import numpy as np
import pytest
from grain import experimental

import grain_packing as gp
from tests.helpers import (
    NO_THREADS,
    assert_resumes_exactly,
    assert_resumes_or_rejects,
    concat_split,
    get_column,
    get_state_after,
    get_tokens,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    needs_grain_19,
    parametrize_four_bin_packers,
    read_rows_and_states,
    restore_iterator,
    to_comparable,
    to_elements,
)

DOCUMENTS = make_random_documents(300, 12)
CHANGED_PARENTS = {
    "seed": make_map_dataset(DOCUMENTS).shuffle(1)[::2],
    "host count": make_map_dataset(DOCUMENTS).shuffle(0)[::3],
    "host": make_map_dataset(DOCUMENTS).shuffle(0)[1::2],
    "values": make_map_dataset(DOCUMENTS)
    .shuffle(0)[::2]
    .map(lambda element: {"x": element["x"] + 1}),
    "filter": make_map_dataset(DOCUMENTS)
    .shuffle(0)[::2]
    .filter(lambda element: element["x"][0] % 3 == 0),
}


@parametrize_four_bin_packers
@pytest.mark.parametrize("change", CHANGED_PARENTS)
def test_rejects_changed_elements_before_first_row(pack, change):
    _, states = read_rows_and_states(
        pack(make_map_dataset(DOCUMENTS).shuffle(0)[::2], 32)
    )
    for state in states[1::3]:
        with pytest.raises(
            ValueError, match="shuffle seed, host count or worker count"
        ):
            next(restore_iterator(pack(CHANGED_PARENTS[change], 32), state))


@parametrize_four_bin_packers
def test_verification_error_is_raised_on_every_next_call(pack):
    resumed = restore_iterator(
        pack(DOCUMENTS[::-1], 32), get_state_after(pack(DOCUMENTS, 32), 9)
    )
    for _ in range(3):
        with pytest.raises(ValueError, match="verify_resume=False"):
            next(resumed)


@parametrize_four_bin_packers
def test_verification_checks_more_than_one_element(pack):
    elements = to_elements([1, 2]) * 200
    state = get_state_after(pack(elements, 2), 130)
    with pytest.raises(ValueError, match="mismatch in the input data"):
        next(
            restore_iterator(
                pack([*elements[:110], *to_elements([3, 4]), *elements[111:]], 2), state
            )
        )


@parametrize_four_bin_packers
def test_resumes_on_changed_data_without_verify_resume(pack):
    rows, states = read_rows_and_states(pack(DOCUMENTS, 32))
    negated = [{"x": -element["x"]} for element in DOCUMENTS]
    resumed = restore_iterator(pack(negated, 32, verify_resume=False), states[9])
    assert get_column(resumed) == [
        [-token for token in row["x"][1]] for row in rows[9:]
    ]
    shorter = pack(
        [{"x": element["x"][:1]} for element in DOCUMENTS], 32, verify_resume=False
    )
    for state in states[:-9]:
        assert DOCUMENTS[-1]["x"][0] in get_tokens(
            list(restore_iterator(shorter, state))
        )


@parametrize_four_bin_packers
@pytest.mark.parametrize("widen_dtype", [np.int64, np.float64, np.ndarray.tolist])
def test_resumes_with_wider_dtype(pack, widen_dtype):
    wider = pack([{"x": widen_dtype(element["x"])} for element in DOCUMENTS], 32)
    resumed = restore_iterator(wider, get_state_after(pack(DOCUMENTS, 32), 20))
    assert to_comparable(resumed) == to_comparable(pack(DOCUMENTS, 32))[20:]


def test_resumes_with_renamed_feature_at_element_boundary():
    state = get_state_after(concat_split(make_documents([2, 2]), 2), 1)
    renamed = concat_split(make_documents([2, 2], "y"), {"y": 2})
    assert get_column(restore_iterator(renamed, state), "y") == [[3, 4]]
    with pytest.raises(ValueError, match="mismatch in the input data"):
        next(
            restore_iterator(concat_split(make_documents([1, 3], "y"), {"y": 2}), state)
        )


def add_workers(dataset, worker_count):
    return dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=worker_count))


@pytest.mark.parametrize(
    ("old_worker_count", "new_worker_count"), [(3, 2), (2, 3), (0, 2), (2, 0)]
)
def test_rejects_changed_worker_count(old_worker_count, new_worker_count):
    batches = concat_split(make_map_dataset(DOCUMENTS), 32).batch(2)
    state = iter(add_workers(batches, old_worker_count)).get_state()
    with pytest.raises(ValueError, match="worker count"):
        restore_iterator(add_workers(batches, new_worker_count), state)


def test_worker_reports_restore_failure():
    state = get_state_after(
        add_workers(concat_split(make_map_dataset(DOCUMENTS), 32).map(dict), 1), 50
    )
    two_worker_dataset = add_workers(
        concat_split(make_map_dataset(DOCUMENTS), 32).map(dict), 2
    )
    with pytest.raises(ValueError, match=r"cannot restore.*worker count"):
        next(restore_iterator(two_worker_dataset, state))


def make_hugging_face_stream():
    table = datasets.Dataset.from_dict({"x": [element["x"] for element in DOCUMENTS]})
    return table.to_iterable_dataset(num_shards=4)


@needs_grain_19
@parametrize_four_bin_packers
def test_shuffled_hugging_face_stream_resumes_exactly_or_is_rejected(pack):
    shuffled = make_hugging_face_stream().shuffle(seed=0, buffer_size=50)
    assert_resumes_or_rejects(pack(experimental.HFIterDataset(shuffled), 64), step=3)


@needs_grain_19
@parametrize_four_bin_packers
def test_hugging_face_stream_resumes_after_summarize(pack):
    dataset = pack(experimental.HFIterDataset(make_hugging_face_stream()), 64)
    expected = to_comparable(dataset)
    gp.summarize(dataset, limit=10)
    assert_resumes_exactly(dataset, step=3)
    # A restore must not change the start position of a later iterator.
    assert to_comparable(dataset) == expected


@needs_grain_19
def test_hugging_face_stream_in_workers_resumes_without_token_loss():
    table = datasets.Dataset.from_dict({"x": [[i] * 4 for i in range(200)]})
    rows = concat_split(experimental.HFIterDataset(table.to_iterable_dataset(4)), 8)
    iterator = iter(rows.mp_prefetch(grain.MultiprocessingOptions(2)))
    emitted_rows = list(itertools.islice(iterator, 70))
    iterator.set_state(iterator.get_state())
    assert (
        sorted(get_tokens([*emitted_rows, *iterator]))
        == np.repeat(range(200), 4).tolist()
    )


@needs_grain_19
def test_idle_hugging_face_corpus_keeps_its_position():
    rare_corpus = experimental.HFIterDataset(make_hugging_face_stream())
    common_corpus = make_map_dataset(to_elements([-1])).repeat(1500).to_iter_dataset()
    dataset = concat_split(
        grain.IterDataset.mix([common_corpus, rare_corpus], [300, 1]), 16
    )
    resumed = restore_iterator(dataset, get_state_after(dataset, 28))
    list(itertools.islice(resumed, 8))
    assert (
        to_comparable(restore_iterator(dataset, resumed.get_state()))
        == to_comparable(dataset)[36:]
    )


@parametrize_four_bin_packers
def test_repeated_interleave_resumes_exactly_or_is_rejected(pack):
    files = [
        make_iter_dataset(DOCUMENTS[start : start + 50]) for start in range(0, 200, 50)
    ]
    interleaved = experimental.InterleaveIterDataset(files, cycle_length=4)
    assert_resumes_or_rejects(
        pack(experimental.RepeatIterDataset(interleaved, 2), 64), 2
    )


@needs_grain_19
@parametrize_four_bin_packers
def test_rejects_elastic_iterator_at_first_save(pack, tmp_path):
    files = [make_iter_dataset(DOCUMENTS[:150]), make_iter_dataset(DOCUMENTS[150:])]
    rows = pack(experimental.InterleaveIterDataset(files, cycle_length=2), 32)
    elastic = experimental.ElasticIterator(rows, 2, grain.sharding.NoSharding())
    next(elastic)
    with pytest.raises(ValueError, match="ConcatThenSplitMapDataset"):
        grain.checkpoint.CheckpointHandler().save(tmp_path, elastic)


@parametrize_four_bin_packers
def test_get_state_from_another_thread_is_consistent_during_next(pack):
    dataset = pack(
        make_map_dataset(DOCUMENTS).map(dict).to_iter_dataset(NO_THREADS), 128
    )
    _, states = read_rows_and_states(dataset)
    iterator, observed_states, event_counter = iter(dataset), [], itertools.count()

    def save_on_another_thread(frame, event, argument):
        if "grain_packing" not in frame.f_code.co_filename:
            return None
        if next(event_counter) % 23 == 0:
            save_thread = threading.Thread(
                target=lambda: observed_states.append(iterator.get_state())
            )
            save_thread.start()
            save_thread.join()
        return save_on_another_thread

    for emitted_count in range(len(states) - 1):
        sys.settrace(save_on_another_thread)
        try:
            next(iterator)
        finally:
            sys.settrace(None)
        assert all(
            state in states[emitted_count : emitted_count + 2]
            for state in observed_states
        )
        observed_states.clear()
    assert next(event_counter) > 5000


@needs_grain_19
@pytest.mark.parametrize("is_mixed", [False, True])
def test_start_of_hugging_face_stream_restores_after_an_unread_restore(is_mixed):
    table = datasets.Dataset.from_dict({"x": [[n, n] for n in range(1, 301)]})
    parent = experimental.HFIterDataset(table.to_iterable_dataset())
    dataset = concat_split(grain.IterDataset.mix([parent]) if is_mixed else parent, 8)
    rows, states = read_rows_and_states(dataset)
    assert "'hf_state_dict': None" in str(states[1]["parent"])
    iterator = restore_iterator(dataset, states[60])
    iterator.set_state(states[1])
    assert to_comparable(iterator) == rows[1:]

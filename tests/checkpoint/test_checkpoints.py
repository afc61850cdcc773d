"""Checkpoints: Orbax round trips, Grain's format, changed options, invalid states."""

import itertools
import json

import grain
import orbax.checkpoint as ocp
import pytest

from tests.helpers import (
    NO_THREADS,
    RecordingSource,
    concat_split,
    get_column,
    get_state_after,
    get_tokens,
    make_documents,
    make_iter_dataset,
    make_map_dataset,
    make_random_documents,
    parametrize_packers,
    restore_iterator,
    round_trip_json,
    run_python,
    to_comparable,
    to_elements,
)

THREE_ELEMENTS = to_elements([1, 2, 3], [4, 5, 6], [7, 8, 9])


def test_resumes_mid_element_from_json_state():
    dataset = concat_split(THREE_ELEMENTS, 4)
    assert get_column(restore_iterator(dataset, get_state_after(dataset, 1))) == [
        [5, 6, 7, 8],
        [9, 0, 0, 0],
    ]


RESTORE_SCRIPT = """
import json, sys, grain, orbax.checkpoint as ocp
from tests import helpers
rows = iter(getattr(helpers, sys.argv[2])(helpers.make_random_documents(20, 6), 8))
with ocp.CheckpointManager(sys.argv[1]) as manager:
    remaining_rows = {}
    for step in sorted(manager.all_steps(), reverse=True):
        manager.restore(step, args=grain.checkpoint.CheckpointRestore(rows))
        remaining_rows[step] = helpers.get_column(rows)
print(json.dumps(remaining_rows))
"""


@parametrize_packers
def test_orbax_restores_every_step_in_new_process(pack, tmp_path):
    dataset = pack(make_random_documents(20, 6), 8)
    rows, iterator = get_column(dataset), iter(dataset)
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in range(len(rows) + 1):
            manager.save(step, args=grain.checkpoint.CheckpointSave(iterator))
            manager.wait_until_finished()
            next(iterator, None)
    remaining_rows = json.loads(
        run_python("-c", RESTORE_SCRIPT, tmp_path, pack.__name__)
    )
    assert remaining_rows == {str(step): rows[step:] for step in range(len(rows) + 1)}


@pytest.mark.parametrize("lengths", [[12], [3, 3, 6], [1] * 12])
@pytest.mark.parametrize(("old_length", "new_length"), [(2, 4), (5, 2), (3, 100)])
def test_resumes_at_next_token_after_row_length_change(lengths, old_length, new_length):
    state = get_state_after(concat_split(make_documents(lengths), old_length), 2)
    rows = list(
        restore_iterator(concat_split(make_documents(lengths), new_length), state)
    )
    assert get_tokens(rows) == list(range(2 * old_length + 1, 13))


def test_remainder_equal_to_new_row_length_is_not_repeated():
    options = {"split_full_length_features": False}
    state = get_state_after(concat_split(make_documents([6]), 4, **options), 1)
    rows = restore_iterator(concat_split(make_documents([6]), 6, **options), state)
    assert get_column(rows) == [[5, 6, 0, 0, 0, 0]]


def test_rejects_row_length_change_with_pending_full_length_rows():
    elements, options = (
        make_documents([1, 4, 4, 5]),
        {"split_full_length_features": False},
    )
    state = get_state_after(concat_split(elements, 4, **options), 2)
    with pytest.raises(ValueError, match=r"saved with \(x=4.*these \(x=5"):
        restore_iterator(concat_split(elements, 5, **options), state)


def test_rejects_feature_change_mid_element():
    state = get_state_after(concat_split(THREE_ELEMENTS, 4), 1)
    with pytest.raises(ValueError, match=r"features \['x'\].*\['y'\]"):
        restore_iterator(concat_split([], {"y": 4}), state)


@pytest.mark.parametrize("split_full_length", [True, False])
@pytest.mark.parametrize("convert", [round_trip_json, dict])
def test_restores_grain_concat_then_split_state(split_full_length, convert):
    elements = make_random_documents(60, 11)
    options = {
        "length_struct": {"x": 5},
        "split_full_length_features": split_full_length,
    }
    grain_dataset = grain.experimental.ConcatThenSplitIterDataset(
        make_iter_dataset(elements), **options
    )
    rows, grain_iterator = to_comparable(grain_dataset), iter(grain_dataset)
    for emitted_count in range(len(rows) + 2):
        resumed = iter(
            concat_split(elements, 5, split_full_length_features=split_full_length)
        )
        resumed.set_state(convert(grain_iterator.get_state()))
        assert to_comparable(resumed) == rows[emitted_count:]
        next(grain_iterator, None)


def test_restores_grain_state_that_exceeds_pending_row_limit():
    elements = make_documents([1, *[2] * 1500, 1, 1, 2, 1])
    options = {"split_full_length_features": False}
    grain_dataset = grain.experimental.ConcatThenSplitIterDataset(
        make_iter_dataset(elements), length_struct={"x": 2}, **options
    )
    dataset = concat_split(elements, 2, **options)
    resumed = restore_iterator(dataset, get_state_after(grain_dataset, 1200))
    assert to_comparable([next(resumed)]) == to_comparable(grain_dataset)[1200:1201]
    assert (
        to_comparable(restore_iterator(dataset, resumed.get_state()))
        == to_comparable(grain_dataset)[1201:]
    )


@parametrize_packers
def test_state_size_and_restore_reads_do_not_grow_with_position(pack):
    recording = RecordingSource(make_random_documents(500, 16))
    dataset = pack(make_map_dataset(recording).repeat().to_iter_dataset(NO_THREADS), 16)
    state_sizes, read_counts = [], []
    for row_count in (300, 30_000):
        state = get_state_after(dataset, row_count)
        recording.reads.clear()
        next(restore_iterator(dataset, state))
        state_sizes.append(len(json.dumps(state)))
        read_counts.append(len(recording.reads))
    assert state_sizes[1] < state_sizes[0] + 80
    assert max(read_counts) < 1000


@parametrize_packers
def test_get_state_returns_independent_copy(pack):
    iterator = iter(pack(make_random_documents(20, 4), 4))
    for _ in range(2):
        state = iterator.get_state()
        expected = round_trip_json(state)
        for key in ("parent", "planner", "layouts", "digests"):
            state[key].clear()
        assert iterator.get_state() == expected
        next(iterator)


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"version": 4}, "newer than 3"),
        ({"version": None}, "malformed"),
        ({"packer": "bin_pack"}, "saved by the packer 'bin_pack'"),
        ({"anchor": -1}, "malformed"),
        ({"anchor": 99}, "malformed"),
        ({"element": "1"}, "malformed"),
        ({"jumps": "{"}, "malformed"),
        ({"layouts": {"x": "int99"}}, "malformed"),
        ({"planner": {}}, "malformed"),
        (
            {
                "planner": {
                    "offsets": {"x": -1},
                    "rows_done": 0,
                    "wait_unbounded": False,
                }
            },
            "malformed",
        ),
        ({"extra": 1}, "malformed"),
        ({"parent": {}}, "parent cannot restore"),
        ({"parent": {"next_index": 99}}, "parent cannot restore"),
    ],
)
def test_rejects_invalid_state_and_leaves_iterator_unchanged(
    overrides, message_pattern
):
    dataset = concat_split(THREE_ELEMENTS, 4)
    for emitted_count in (0, 1):
        iterator = iter(dataset)
        list(itertools.islice(iterator, emitted_count))
        with pytest.raises(ValueError, match=message_pattern):
            iterator.set_state(get_state_after(dataset, 2) | overrides)
        assert get_column(iterator) == get_column(dataset)[emitted_count:]


@pytest.mark.parametrize("state", [None, "{}", {}, {"next_index": 3}])
def test_rejects_non_state_value(state):
    with pytest.raises(ValueError, match="malformed"):
        iter(concat_split(THREE_ELEMENTS, 4)).set_state(state)


@pytest.mark.parametrize(
    "shorter_elements",
    [THREE_ELEMENTS[:1], THREE_ELEMENTS[:2], [*THREE_ELEMENTS[:2], *to_elements([7])]],
)
def test_rejects_state_saved_on_longer_data(shorter_elements):
    state = get_state_after(concat_split(THREE_ELEMENTS, 4), 2)
    with pytest.raises(ValueError, match="over the same data"):
        list(restore_iterator(concat_split(shorter_elements, 4), state))

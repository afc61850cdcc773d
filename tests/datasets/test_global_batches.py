"""MixtureMapDataset and GlobalBatchIterDataset."""

import collections
import itertools
import json
import pickle
import shutil
import time
from fractions import Fraction

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grain_packing as gp
from tests.helpers import (
    ROOT,
    RecordingSource,
    get_column,
    get_state_after,
    make_map_dataset,
    make_random_documents,
    restore_iterator,
    to_comparable,
)
from tests.random_access.test_token_rows import compute_digest

HUGE_CORPUS = make_map_dataset(range(10**14)).map(lambda n: {"x": n})
STAGES = [(40, {"a": 0.8, "b": 0.2}), (60, {"a": 0.5, "b": 0.2, "c": 0.3})]


def make_index_mixture(stages):
    names = {name for _, weights in stages for name in weights}
    return gp.MixtureMapDataset(dict.fromkeys(names, HUGE_CORPUS), stages)


def assert_proportional(rows, weights, row_count):
    total_weight = sum(map(Fraction, weights.values()))
    consumed = rows.consumed(row_count)
    assert sum(consumed.values()) == row_count
    assert all(
        abs(
            consumed[corpus_name]
            - row_count * Fraction(weights[corpus_name]) / total_weight
        )
        < 2
        for corpus_name in weights
    )
    name, corpus_row = rows.locate(row_count)
    assert corpus_row == consumed[name]
    assert rows.consumed(row_count + 1) == consumed | {name: corpus_row + 1}


@settings(max_examples=60)
@given(
    st.lists(st.floats(1e-8, 1e3) | st.integers(1, 9), min_size=1, max_size=12),
    st.integers(0, 300) | st.integers(0, 10**13 - 1),
)
def test_each_corpus_is_within_two_rows_of_its_proportion(weights, row_count):
    weights = {str(k): weight for k, weight in enumerate(weights)}
    assert_proportional(make_index_mixture([(10**13, weights)]), weights, row_count)


@pytest.mark.parametrize(
    "weights",
    [[1 + k % 7 for k in range(2000)], [1.618**k for k in range(40)], [1, 1.009, 1e-8]],
)
def test_proportions_hold_for_many_corpora_and_deep_trees(weights):
    weights = {str(k): weight for k, weight in enumerate(weights)}
    rows = make_index_mixture([(10**13, weights)])
    for row_count in 1, 999, 10**8 + 1, 10**12:
        assert_proportional(rows, weights, row_count)


def locate_rows(rows, row_count=None):
    return list(map(rows.locate, range(row_count or len(rows))))


def test_each_corpus_continues_in_order_across_stages():
    rows = make_index_mixture(
        [*STAGES, (9, {"c": 1}), (0, {"a": 1}), (30, {"a": 1, "b": 1, "c": 0})]
    )
    consumed = collections.Counter()
    for index, (name, row) in enumerate(locate_rows(rows)):
        assert row == consumed[name] == rows[index]["x"]
        assert +collections.Counter(rows.consumed(index)) == consumed
        consumed[name] += 1
    assert rows.consumed(len(rows)) == {"a": 77, "b": 35, "c": 27}
    assert to_comparable(rows.batch(7)) == to_comparable(
        grain.MapDataset.batch(rows, 7)
    )


def test_rows_are_independent_of_later_stages_and_weight_order_and_scale():
    expected = locate_rows(
        make_index_mixture([(99, {"a": 0.1, "b": 0.1, "c": 0.3, "d": 0.1})]), 50
    )
    for weights in (
        {"d": 1, "c": 3, "b": 1, "a": 1},
        {k: np.float32(0.3 if k == "c" else 0.1) for k in "cabd"},
    ):
        assert (
            locate_rows(make_index_mixture([(50, weights), (9, {"0": 1, "a": 1})]), 50)
            == expected
        )


def write_corpora(data_directory, token_offset=0):
    """Writes corpora a, b and c. Corpus k counts up from k million; 1 is the EOS ID."""
    for k, name in enumerate("abc"):
        tokens = np.arange(2, 2002) + k * 10**6 + token_offset
        tokens[np.arange(1, 44) ** 2] = 1
        (data_directory / name).mkdir(parents=True, exist_ok=True)
        for file_index, file_tokens in enumerate(np.split(tokens, 2)):
            np.save(
                data_directory / name / f"{file_index}.npy", file_tokens.astype("u4")
            )
    return data_directory


@pytest.fixture
def data_directory(tmp_path):
    return write_corpora(tmp_path / "first")


def open_corpus(data_directory, name="a", **options):
    options = {"length": 8, "eos_id": 1, "seed": 0} | options
    return gp.TokenRowsMapDataset(f"{data_directory}/{name}/*.npy", **options)


def make_mixture(data_directory, stages=STAGES, make_view=lambda rows: rows, **options):
    corpora = {
        name: make_view(open_corpus(data_directory, name, **options)) for name in "abc"
    }
    return gp.MixtureMapDataset(corpora, stages)


def test_mixes_any_corpora_with_identical_row_specs(data_directory):
    np.arange(900, dtype="u2").tofile(data_directory / "narrow.bin")
    examples = make_map_dataset(gp.TokenDataSource(data_directory / "a", eos_id=1)).map(
        gp.NextTokenTargets("tokens")
    )
    options = {
        "length_struct": {"inputs": 8},
        "aligned_features": {"targets": "inputs"},
    }
    corpora = {
        "plain": open_corpus(data_directory),
        "view": open_corpus(data_directory, "b")[9:].shuffle(1),
        "by bos": open_corpus(data_directory, "c", eos_id=None, bos_id=1),
        "narrow": gp.TokenRowsMapDataset(
            data_directory / "narrow.bin", length=8, dtype="u2", eos_id=1
        ),
        "indexed": gp.ConcatThenSplitMapDataset(examples, num_epochs=1, **options),
        "mapped": open_corpus(data_directory).map(dict),
        "lists": make_map_dataset(
            [
                {k: v.tolist() for k, v in row.items()}
                for row in open_corpus(data_directory)
            ]
        ),
    }
    rows = pickle.loads(
        pickle.dumps(gp.MixtureMapDataset(corpora, [(140, dict.fromkeys(corpora, 1))]))
    )
    expected = [corpora[name][row] for name, row in locate_rows(rows)]
    batches = list(gp.GlobalBatchIterDataset(rows, 20))
    for key in expected[0]:
        assert np.array_equal(
            np.concatenate([batch[key] for batch in batches]),
            [row[key] for row in expected],
        )
    assert len({batch["inputs"].dtype for batch in batches}) == 1


def test_rejects_invalid_mixture_plan(data_directory):
    with pytest.raises(
        ValueError, match=r"1,200 rows of the corpus 'a'.* has 500.* 5 epochs"
    ):
        make_mixture(data_directory, [(1500, {"a": 4, "b": 1})], num_epochs=2)
    for mismatched_corpus in (
        open_corpus(data_directory, length=9),
        open_corpus(data_directory).map(lambda row: {"x": 1}),
    ):
        with pytest.raises(ValueError, match=r"'b' have (the|no) key 'inputs'"):
            gp.MixtureMapDataset(
                {"a": open_corpus(data_directory), "b": mismatched_corpus},
                [(9, {"a": 1}), (1, {"b": 1})],
            )
    for stages, error_pattern in (
        ([(9, {"z": 1})], "names 'z'"),
        ([(9, {"a": -1})], "finite weight"),
        ([(9, {"a": float("nan")})], "finite weight"),
        ([(9, {"a": 0})], "more than 0"),
        ([(9.5, {"a": 1})], "num_rows"),
        ((9, {"a": 1}), "Pass a pair"),
        ([], "sum of the stages"),
    ):
        with pytest.raises(ValueError, match=error_pattern):
            make_mixture(data_directory, stages)


def test_plan_table_lists_rows_tokens_and_epochs(data_directory):
    lines = (
        make_mixture(data_directory, make_view=lambda rows: rows.repeat())
        .plan_table()
        .splitlines()
    )
    assert [line.split() for line in lines[:2] + lines[-1:]] == [
        ["stage", "corpus", "rows", "tokens", "epochs"],
        ["0", "a", "32", "256", "0.13"],
        ["all", "c", "18", "144", "0.07"],
    ]


def iterate_global_batches(rows, batch_size, host_count, state=None):
    shards = [
        grain.sharding.ShardOptions(host_index, host_count)
        for host_index in range(host_count)
    ]
    datasets = [
        gp.GlobalBatchIterDataset(rows, batch_size, shard_options=shard)
        for shard in shards
    ]
    iterators = [
        restore_iterator(dataset, state) if state else iter(dataset)
        for dataset in datasets
    ]
    for host_batches in zip(*iterators, strict=True):
        states = {json.dumps(iterator.get_state()) for iterator in iterators}
        assert len(states) == 1
        batch = {
            key: np.concatenate([host_batch[key] for host_batch in host_batches])
            for key in host_batches[0]
        }
        yield batch, json.loads(states.pop())


@pytest.mark.parametrize("host_count", [1, 2, 8])
@pytest.mark.parametrize("map_functions", [[], [dict]])
def test_global_batches_contain_rows_in_order_then_padding(
    data_directory, host_count, map_functions
):
    rows = make_mixture(data_directory)
    expected = rows.batch(100)[0]
    for map_function in map_functions:
        rows = rows.map(map_function)
    batches = [batch for batch, _ in iterate_global_batches(rows, 24, host_count)]
    for key, values in expected.items():
        actual = np.concatenate([batch[key] for batch in batches])
        assert actual.tolist() == values.tolist() + [[0] * 8] * 20


def test_padding_rows_contain_no_examples_or_labels():
    elements = [
        element | {"labels": element["x"], "id": i}
        for i, element in enumerate(make_random_documents(3, 4))
    ]
    rows = gp.BinPackMapDataset(
        make_map_dataset(elements),
        lengths=gp.measure_lengths(make_map_dataset(elements), "x"),
        length_struct={"x": 16},
        aligned_features={"labels": "x"},
        example_id="id",
    )
    for dataset in rows, rows.map(dict):
        ((batch, _),) = iterate_global_batches(dataset, 2, 2)
        assert set(batch["labels"][1]) == {-100}
        assert len(gp.unpack(batch, batch["x"])) == 3


def test_state_restores_with_different_hosts_batch_size_stages_epochs_and_paths(
    data_directory, server
):
    _, state = list(iterate_global_batches(make_mixture(data_directory), 12, 3))[3]
    shutil.copytree(data_directory, data_directory.parent / "moved")
    corpora = {
        name: gp.TokenRowsMapDataset(
            [f"{server.url}/moved/{name}/{file_index}.npy" for file_index in (0, 1)],
            length=8,
            eos_id=1,
            seed=0,
            num_epochs=3,
        )
        for name in "abc"
    }
    stages = [STAGES[0], (8, STAGES[1][1]), (32, {"c": 1, "new": 1})]
    rows = gp.MixtureMapDataset(
        corpora | {"new": open_corpus(data_directory, seed=5)}, stages
    )
    remaining_batches = [
        batch for batch, _ in iterate_global_batches(rows.map(dict), 16, 2, state)
    ]
    assert to_comparable(remaining_batches) == to_comparable(rows[48:].batch(16))
    assert to_comparable(
        gp.GlobalBatchIterDataset(rows, 16, start_row=48)
    ) == to_comparable(remaining_batches)


def test_added_epochs_resume_after_padded_batch(data_directory):
    *_, (_, state) = iterate_global_batches(open_corpus(data_directory), 16, 1)
    two_epoch_rows = open_corpus(data_directory, num_epochs=2)
    batch, _ = next(iterate_global_batches(two_epoch_rows, 16, 1, state))
    assert get_column([batch], "inputs") == get_column(
        [two_epoch_rows[250:].batch(16)[0]], "inputs"
    )


def make_indexed_rows(seed):
    documents = make_map_dataset([{"x": [n] * 4} for n in range(400)]).shuffle(seed)
    return gp.ConcatThenSplitMapDataset(
        documents, lengths=[4] * 400, length_struct={"x": 8}
    )


def open_corpus_with_reversed_files(data_directory):
    return gp.TokenRowsMapDataset(
        sorted(data_directory.glob("a/*"), reverse=True), length=8, eos_id=1, seed=0
    )


def make_mixture_with_extra_file(data_directory):
    np.save(data_directory / "a" / "2.npy", np.uint32([5, 1]))
    return make_mixture(data_directory)


@pytest.mark.parametrize(
    ("make_saved_rows", "make_restored_rows"),
    [
        (
            make_mixture,
            lambda path: make_mixture(path, [(40, {"a": 0.8, "b": 0.2001}), STAGES[1]]),
        ),
        (
            make_mixture,
            lambda path: make_mixture(path, [(39, STAGES[0][1]), STAGES[1]]),
        ),
        (
            make_mixture,
            lambda path: make_mixture(path, [STAGES[0], (7, STAGES[1][1]), STAGES[1]]),
        ),
        (make_mixture, lambda path: make_mixture(path, seed=1)),
        (make_mixture, lambda path: make_mixture(path, length=9)),
        (make_mixture, lambda path: make_mixture(path, eos_id=None)),
        (
            make_mixture,
            lambda path: make_mixture(path, make_view=lambda rows: rows[1:]),
        ),
        (make_mixture, lambda path: make_mixture(path).shuffle(0)),
        (make_mixture, lambda path: make_mixture(write_corpora(path, token_offset=1))),
        (make_mixture, make_mixture_with_extra_file),
        (open_corpus, open_corpus_with_reversed_files),
        (open_corpus, lambda path: open_corpus(path)[:40]),
        (
            lambda path: open_corpus(path).shuffle(0),
            lambda path: open_corpus(path, num_epochs=2).shuffle(0),
        ),
        (
            lambda path: open_corpus(path, length=50).repeat(),
            lambda path: open_corpus(path, length=50, num_epochs=2).repeat(),
        ),
        (lambda path: make_indexed_rows(0), lambda path: make_indexed_rows(1)),
        (
            lambda path: HUGE_CORPUS,
            lambda path: HUGE_CORPUS.map(lambda row: {"x": row["x"] + 1}),
        ),
        (
            lambda path: grain.MapDataset.mix(
                [open_corpus(path), open_corpus(path, "b")], [100, 101]
            ),
            lambda path: grain.MapDataset.mix(
                [open_corpus(path), open_corpus(path, "b")], [100, 102]
            ),
        ),
    ],
)
def test_rejects_state_if_preceding_rows_differ(
    make_saved_rows, make_restored_rows, data_directory
):
    state = get_state_after(
        gp.GlobalBatchIterDataset(make_saved_rows(data_directory), 12), 4
    )
    iterator = iter(gp.GlobalBatchIterDataset(make_restored_rows(data_directory), 12))
    with pytest.raises(ValueError, match=r"mismatch at next_row=48.*new stage"):
        iterator.set_state(state)
    assert iterator.get_state()["next_row"] == 0


def test_retries_failed_read_of_generic_dataset():
    rows = make_map_dataset(
        RecordingSource([{"x": [n]} for n in range(40)], fails_once=[17])
    )
    iterator, batches = iter(gp.GlobalBatchIterDataset(rows, 4)), []
    with pytest.raises(OSError, match="hiccup"):
        batches.extend(iterator)
    assert np.ravel(get_column([*batches, *iterator])).tolist() == list(range(40))


def test_prefetches_rows_of_all_corpora(data_directory, server):
    urls = {
        name: [f"{server.url}/first/{name}/{file_index}.npy" for file_index in (0, 1)]
        for name in "abc"
    }
    corpora = {
        name: gp.TokenRowsMapDataset(urls[name], length=8, seed=0) for name in urls
    }
    rows = gp.MixtureMapDataset(corpora, [(600, dict.fromkeys("abc", 1))])
    server.latency, server.max_in_flight = 0.1, 0
    assert len(list(gp.GlobalBatchIterDataset(rows, 4))) == 150
    assert server.max_in_flight > 100

    # Two batches need 8 rows, and their pages hold at most 516 rows, so 600
    # requests imply prefetching.
    batches = iter(gp.GlobalBatchIterDataset(rows, 4))
    server.latency = 0
    server.requests.clear()
    next(batches), next(batches)
    deadline = time.monotonic() + 20
    while len(server.requests) < 600 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(server.requests) >= 600


def test_supports_element_spec_device_put_orbax_and_close(data_directory, tmp_path):
    dataset = gp.GlobalBatchIterDataset(make_mixture(data_directory), 8)
    spec = grain.experimental.get_element_spec(dataset)["targets"]
    assert (spec.shape, spec.dtype) == ((8, 8), np.int32)
    on_device = grain.experimental.device_put(dataset, jax.devices()[0])
    saved, resumed = iter(on_device), iter(on_device)
    assert isinstance(next(saved)["inputs"], jax.Array)
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        manager.save(1, args=grain.checkpoint.CheckpointSave(saved))
        manager.wait_until_finished()
        manager.restore(1, args=grain.checkpoint.CheckpointRestore(resumed))
    assert to_comparable(resumed) == to_comparable(dataset)[1:]
    closed = iter(dataset)
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        next(closed)


def test_rejects_invalid_arguments_and_states(data_directory):
    rows = open_corpus(data_directory)
    with pytest.raises(ValueError, match="3 hosts cannot share"):
        gp.GlobalBatchIterDataset(
            rows, 8, shard_options=grain.sharding.ShardOptions(0, 3)
        )
    with pytest.raises(ValueError, match="Row 1 is None"):
        list(
            gp.GlobalBatchIterDataset(HUGE_CORPUS.filter(lambda row: row["x"] != 1), 2)
        )
    with pytest.raises(ValueError, match="must have identical keys"):
        list(
            gp.GlobalBatchIterDataset(make_map_dataset([{"x": [1]}, {"x": [1, 2]}]), 2)
        )
    dataset = gp.GlobalBatchIterDataset(rows, 8)
    with pytest.raises(ValueError, match="leave mp_prefetch out"):
        dataset.set_slice(slice(0, None, 2))
    state = get_state_after(dataset, 1)
    for invalid_state, error_pattern in (
        ({"global_next_index": 8}, "malformed"),
        (state | {"next_row": -1}, "malformed"),
        (state | {"version": 3}, "Upgrade"),
        (state | {"fingerprint": "[1, 2]"}, "malformed"),
    ):
        with pytest.raises(ValueError, match=error_pattern):
            restore_iterator(dataset, invalid_state)


RELEASED_DATASETS = {
    "mixture": make_mixture,
    "view": lambda data_directory: (
        open_corpus(data_directory, num_epochs=2)[5:].shuffle(1).repeat(2)
    ),
    "indexed": lambda data_directory: make_indexed_rows(0),
    "any": lambda data_directory: make_map_dataset(
        [{"x": [n], "text": "a"} for n in range(99)]
    ),
}


@pytest.mark.parametrize("name", RELEASED_DATASETS)
def test_released_state_gives_same_remaining_rows(name, data_directory):
    """The fixture holds released states: never modify an existing entry."""
    fixture_path = ROOT / "tests" / "fixtures" / "global_batches_v1.json"
    saved = json.loads(fixture_path.read_text())[name]
    remaining_batches = restore_iterator(
        gp.GlobalBatchIterDataset(RELEASED_DATASETS[name](data_directory), 12),
        saved["state"],
    )
    assert compute_digest(to_comparable(remaining_batches)) == saved["remaining_rows"]


def test_released_mixtures_are_stable():
    rows = make_index_mixture([(10**13, {str(k): 1 + k % 5 * 0.37 for k in range(50)})])
    indices = itertools.chain(range(200), range(10**12, 10**12 + 200))
    assert compute_digest(list(map(rows.locate, indices))) == "ac1b038f6623a2e7"


@pytest.mark.parametrize("kind", ["plain", "tokens", "mapped tokens"])
def test_repeated_slice_of_an_endless_dataset_has_grains_rows(kind, data_directory):
    """Grain computes its indices as Python integers, which pass 2**63."""
    rows = {
        "plain": lambda: make_map_dataset([{"inputs": [n] * 8} for n in range(250)]),
        "tokens": lambda: open_corpus(data_directory),
        "mapped tokens": lambda: open_corpus(data_directory).map(dict),
    }[kind]()
    indices = grain.MapDataset.range(250).shuffle(1).repeat()[:6].repeat(5)
    expected = [list(rows[indices[i]]["inputs"]) for i in range(30)]
    view = rows.shuffle(1).repeat()[:6].repeat(5)
    assert get_column(gp.GlobalBatchIterDataset(view, 30), "inputs") == [expected]
    if kind == "plain":
        stream = gp.ConcatThenSplitIterDataset(view, length_struct={"inputs": 8})
        assert get_column(stream, "inputs") == expected

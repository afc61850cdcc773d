"""A global-batch state restores exactly if the rows before it are the same."""

import json
import random
import re

import grain
import numpy as np
import pytest

import grain_packing as gp
from grain_packing._src.planning.mixture_schedule import MixtureSchedule
from grain_packing._src.random_access.fingerprinter import make_fingerprinter
from tests.helpers import (
    RecordingSource,
    get_state_after,
    make_map_dataset,
    restore_iterator,
    to_comparable,
)

concatenate, mix = grain.MapDataset.concatenate, grain.MapDataset.mix
SAVED_ROW = 150


@pytest.fixture(autouse=True)
def token_files(tmp_path, monkeypatch):
    """Writes the corpora a, b and c, of two files and 100 rows each."""
    monkeypatch.chdir(tmp_path)
    for k, name in enumerate("abc"):
        for index, tokens in enumerate(np.split(np.arange(400) + 1000 * k + 2, 2)):
            np.save(f"{name}{index}.npy", tokens)


def open_tokens(name="a", epochs=1, pattern="*", **options):
    options = {"length": 4, "seed": 0} | options
    return gp.TokenRowsMapDataset(f"{name}{pattern}.npy", num_epochs=epochs, **options)


def open_packed(name="a", epochs=1, seed=0):
    documents = make_map_dataset([{"x": [ord(name), n]} for n in range(200)])
    return gp.ConcatThenSplitMapDataset(
        documents,
        lengths=[2] * 200,
        length_struct={"x": 4},
        num_epochs=epochs,
        seed=seed,
    )


def open_plain(name="a", epochs=1):
    rows = make_map_dataset([{"x": [ord(name), n]} for n in range(100)])
    return rows.repeat(epochs)


def make_mixture(open_rows, *stages):
    names = {name for _, weights in stages for name in weights}
    return gp.MixtureMapDataset({name: open_rows(name, 4) for name in names}, stages)


def save_state(rows):
    return get_state_after(gp.GlobalBatchIterDataset(rows, SAVED_ROW), 1)


def read_rows(rows, stop):
    return to_comparable(
        {key: np.asarray(value) for key, value in rows[i].items()} for i in range(stop)
    )


AB, C = {"a": 1, "b": 1}, {"c": 1}
# Each takes a function that opens a corpus, and whether to apply the change.
REJECTED_CHANGES = {
    "concatenation after more epochs": lambda rows, changed: concatenate(
        [rows("a", 1 + changed), rows("b")]
    ),
    "concatenation after more repeats": lambda rows, changed: concatenate(
        [rows("a").repeat(1 + changed), rows("b")]
    ),
    "repeated concatenation": lambda rows, changed: concatenate(
        [rows("a")[:50], rows("b")[: 80 + changed]]
    ).repeat(),
    "repeated map": lambda rows, changed: (
        rows("a")[: 100 - changed * 20].map(dict).repeat()
    ),
    "repeated mix": lambda rows, changed: mix(
        [rows("a")[: 60 + changed * 10], rows("b")]
    ).repeat(),
    "repeated mixture": lambda rows, changed: make_mixture(
        rows, (130 + changed * 10, AB)
    ).repeat(),
    "identical epochs": lambda rows, changed: rows("a", 2)[: 130 + changed].repeat(
        reseed_each_epoch=False
    ),
    "repeated slice of a repeat": lambda rows, changed: (
        rows("a").repeat()[: 60 + changed * 10].repeat()
    ),
    "stage in a nested mixture": lambda rows, changed: gp.MixtureMapDataset(
        {"inner": make_mixture(rows, (74 + changed, AB), (99, C)), "b": rows("b")},
        [(160, {"inner": 1, "b": 1})],
    ),
    "stage in a sliced mixture": lambda rows, changed: make_mixture(
        rows, (159 + changed, AB), (99, C)
    )[10:],
    "stage in a shuffled mixture": lambda rows, changed: make_mixture(
        rows, (190 + changed * 10, AB), (110 - changed * 10, C)
    ).shuffle(0),
}
ACCEPTED_CHANGES = {
    "first stage of a mixture": lambda rows, changed: (
        make_mixture(rows, (150, {"a": 1}), (50, AB)) if changed else rows("a", 2)
    ),
    "stages of one corpus": lambda rows, changed: make_mixture(
        rows, (10, AB), (50 + changed, C), (150, C)
    ),
    "first parent of a concatenation": lambda rows, changed: concatenate(
        [rows("a", 2), rows("b")][: 1 + changed]
    ),
    "later parents of a concatenation": lambda rows, changed: concatenate(
        [rows("a"), rows("b", 1 + changed), rows("c")][: 2 + changed]
    ),
    "added repeat": lambda rows, changed: (
        rows("a", 2).repeat() if changed else rows("a", 2)
    ),
    "repeat added after a map": lambda rows, changed: (
        rows("a", 2).map(dict).repeat() if changed else rows("a", 2).map(dict)
    ),
    "repeat added to a corpus": lambda rows, changed: gp.MixtureMapDataset(
        {"a": rows("a").repeat() if changed else rows("a"), "b": rows("b")},
        [(150 + changed * 50, AB)],
    ),
    "more epochs in a mix": lambda rows, changed: mix(
        [rows("a", 1 + changed), rows("b").map(dict)]
    ),
    "later stage in a nested mixture": lambda rows, changed: gp.MixtureMapDataset(
        {"inner": make_mixture(rows, (75, AB), (changed * 9, C)), "b": rows("b")},
        [(150, {"inner": 1, "b": 1})],
    ),
    "later stage in a sliced mixture": lambda rows, changed: make_mixture(
        rows, (160, AB), (changed * 9, C)
    )[10:],
    "slice with a later end": lambda rows, changed: rows("a", 4)[
        1 : 301 + changed * 50 : 2
    ],
    "removed end of a slice": lambda rows, changed: (
        rows("a", 2) if changed else rows("a", 2)[:150]
    ),
}
parametrize_corpora = pytest.mark.parametrize(
    "open_rows", [open_tokens, open_packed, open_plain]
)


@parametrize_corpora
@pytest.mark.parametrize("change", REJECTED_CHANGES)
def test_rejects_change_of_earlier_rows(open_rows, change):
    saved, changed = (REJECTED_CHANGES[change](open_rows, flag) for flag in (0, 1))
    state = save_state(saved)
    restore_iterator(gp.GlobalBatchIterDataset(saved, 1), state)
    with pytest.raises(ValueError, match=r"mismatch at next_row=150.* was saved with"):
        restore_iterator(gp.GlobalBatchIterDataset(changed, 1), state)


@parametrize_corpora
@pytest.mark.parametrize("change", ACCEPTED_CHANGES)
def test_accepts_change_of_later_rows(open_rows, change):
    saved, changed = (ACCEPTED_CHANGES[change](open_rows, flag) for flag in (0, 1))
    assert read_rows(saved, SAVED_ROW) == read_rows(changed, SAVED_ROW)
    state = save_state(saved)
    iterator = restore_iterator(gp.GlobalBatchIterDataset(changed, 1), state)
    assert iterator.get_state() == state


def test_rejects_more_epochs_behind_a_repeat_that_has_wrapped():
    for make_view in (
        lambda rows: rows.map(dict).repeat(),
        lambda rows: rows.repeat()[:60].repeat(),
        lambda rows: ReversedHalves(rows),
    ):
        state = save_state(make_view(open_tokens()))
        changed = gp.GlobalBatchIterDataset(make_view(open_tokens(epochs=3)), 1)
        with pytest.raises(ValueError, match="mismatch"):
            restore_iterator(changed, state)


class ReversedHalves(grain.MapDataset):
    """An endless operation whose index arithmetic the package cannot know."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.parents[0][(index ^ 1) % len(self.parents[0])]


def test_custom_operation_accepts_more_epochs_before_it_wraps():
    state = save_state(ReversedHalves(open_tokens(epochs=2)))
    changed = gp.GlobalBatchIterDataset(ReversedHalves(open_tokens(epochs=3)), 1)
    assert restore_iterator(changed, state).get_state() == state


@pytest.mark.parametrize(
    ("order", "difference"),
    [
        ([*range(100), *range(299, 99, -1)], "row_128_digest="),
        ([*range(20), *range(21, 300), 20], "row_32_digest="),
        # No sampled row moves.
        ([*range(140), *range(141, 300)], "row_count=300, but has row_count=299"),
    ],
)
def test_rejects_plain_source_changed_past_its_first_rows(order, difference):
    state = save_state(make_map_dataset([{"x": n} for n in range(300)]))
    changed = make_map_dataset([{"x": n} for n in order])
    with pytest.raises(ValueError, match=difference):
        restore_iterator(gp.GlobalBatchIterDataset(changed, 1), state)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 1}, "seed=0, but has seed=1."),
        ({"eos_id": 7}, "eos_id=None, but has eos_id=7."),
        ({"pattern": "0"}, "file_count=2, but has file_count=1; corpus"),
        ({"name": "c"}, "token_digest='"),
    ],
)
def test_mismatch_names_corpus_field_and_values(options, expected):
    def make_rows(**options):
        code = open_tokens(**{"name": "b", "epochs": 4} | options)
        inner = gp.MixtureMapDataset({"code": code, "web": open_tokens()}, [stage])
        return gp.MixtureMapDataset({"inner": inner}, [(150, {"inner": 1})])

    stage = (150, {"code": 1, "web": 1})
    state = save_state(make_rows())
    with pytest.raises(ValueError, match="mismatch") as error:
        restore_iterator(gp.GlobalBatchIterDataset(make_rows(**options), 1), state)
    assert f"corpus 'inner/code' was saved with {expected}" in str(error.value)
    assert "start_row" not in str(error.value)


@pytest.mark.parametrize(
    ("make_rows", "expected"),
    [
        (lambda n: open_tokens(epochs=4, length=4 + n), "length=4, but has length=5"),
        (lambda n: open_packed(epochs=2, seed=n), "seed=0, but has seed=1"),
        (
            lambda n: make_mixture(open_tokens, (150, {"a": 1 + 2 * n, "b": 1})),
            "stage_at_row_0['a']=0.5, but has stage_at_row_0['a']=0.75",
        ),
        (
            lambda n: make_mixture(
                open_tokens, (150, {"a": 0.3, "b": 0.1 + 0.2 if n else 0.3})
            ),
            "stage_at_row_0_digest=",
        ),
        (
            lambda n: concatenate([open_tokens(epochs=1 + n), open_tokens("b")]),
            "concatenated_row_counts=[100], but has no concatenated_row_counts.",
        ),
        (
            lambda n: open_tokens(epochs=2).shuffle(n),
            "operations='shuffle(seed=0, row_count=200)', but has operations='shuffle(",
        ),
    ],
)
def test_mismatch_names_field_of_dataset(make_rows, expected):
    state = save_state(make_rows(0))
    with pytest.raises(ValueError, match=re.escape(f"was saved with {expected}")):
        restore_iterator(gp.GlobalBatchIterDataset(make_rows(1), 1), state)


def make_random_pipeline(structure, variation, depth):
    """`structure` picks the operations. `variation` rarely changes a parameter."""

    def choose(*values):
        value = structure.choice(values)
        return variation.choice(values) if variation.random() < 0.15 else value

    if not depth:
        name = structure.choice("abc")
        return open_tokens(name, choose(1, 2), length=40, seed=choose(0, 1))
    rows, other = (make_random_pipeline(structure, variation, depth - 1) for _ in "ab")
    size, weight, flag = choose(3, 7, 12), choose(1, 3), choose(False, True)
    finite = rows[: 10 * size]
    return structure.choice(
        [
            lambda: rows.map(dict),
            lambda: finite.repeat(weight, reseed_each_epoch=flag),
            lambda: finite.repeat(reseed_each_epoch=flag)[:40],
            lambda: rows[: 1 + size],
            lambda: rows[weight % len(rows) :: 1 + flag],
            lambda: rows[::-weight],
            lambda: finite.shuffle(weight),
            lambda: grain.MapDataset.source(rows),
            lambda: concatenate([rows, other]),
            lambda: mix([rows, other], [weight, 1]),
            lambda: gp.MixtureMapDataset(
                {"a": rows.repeat(), "b": other.repeat()},
                [(size, {"a": 1}), (size, {"a": weight, "b": 1}), (9, {"b": 1})],
            ),
        ]
    )()


def list_fingerprints(rows, stop):
    fingerprinter = make_fingerprinter(rows, [])
    return [fingerprinter.compute_fingerprint(n + 1).text for n in range(stop)]


@pytest.mark.parametrize("seed", range(60))
def test_equal_fingerprints_imply_equal_rows_in_random_pipelines(seed):
    stop = 45
    pipelines = [
        make_random_pipeline(
            random.Random(seed), random.Random(seed * 3 + k), 3
        ).repeat()
        for k in range(3)
    ]
    rows = [read_rows(pipeline, stop) for pipeline in pipelines]
    texts = [list_fingerprints(pipeline, stop) for pipeline in pipelines]
    for other in 1, 2:
        for n in range(stop):
            if texts[0][n] == texts[other][n]:
                assert rows[0][: n + 1] == rows[other][: n + 1]
    # A restore computes directly what a run has updated step by step.
    for n in range(0, stop, 4):
        fingerprint = make_fingerprinter(pipelines[0], []).compute_fingerprint(n + 1)
        assert fingerprint.text == texts[0][n]


@parametrize_corpora
def test_every_state_of_a_long_run_is_that_of_a_fresh_iterator(open_rows):
    corpora = {name: open_rows(name).repeat() for name in "abc"}
    rows = gp.MixtureMapDataset(corpora, [(700, {"a": 99, "b": 1}), (700, AB | C)])
    iterator = iter(gp.GlobalBatchIterDataset(rows, 7))
    for _ in iterator:
        state = iterator.get_state()
        fresh = gp.GlobalBatchIterDataset(rows, 7, start_row=state["next_row"])
        assert iter(fresh).get_state() == state


def test_state_reads_no_later_row_and_get_state_reads_nothing():
    source = RecordingSource([{"x": n} for n in range(10**4)])
    rows = gp.GlobalBatchIterDataset(make_map_dataset(source), 8, start_row=300)
    iterator = iter(rows)
    assert source.reads == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256]
    iterator.get_state()
    assert len(source.reads) == 10


def test_steps_between_changes_do_no_work_per_corpus(monkeypatch):
    corpus = open_tokens(epochs=10**6)
    corpora = {str(k): corpus for k in range(200)}
    rows = gp.MixtureMapDataset(corpora, [(10**7, dict.fromkeys(corpora, 1))])
    iterator = iter(gp.GlobalBatchIterDataset(rows, 8, start_row=1000))
    monkeypatch.delattr(MixtureSchedule, "count_consumed_rows")
    text = iterator.get_state()["fingerprint"]
    for _ in range(20):
        next(iterator)
        assert iterator.get_state()["fingerprint"] is text
    assert len(json.loads(text)[1]) == 200


@pytest.mark.parametrize("version", [1, 2])
def test_rejects_state_past_the_last_row(version):
    state = save_state(open_tokens(epochs=2))
    if version == 1:
        digests = open_tokens().row_view.compute_row_digests(SAVED_ROW)
        state = {"version": 1, "next_row": SAVED_ROW, **digests._asdict()}
    with pytest.raises(ValueError, match="has only 100 rows"):
        restore_iterator(gp.GlobalBatchIterDataset(open_tokens(), 1), state)
    state["next_row"] = 100
    assert not list(
        restore_iterator(gp.GlobalBatchIterDataset(open_tokens(), 1), state)
    )


def test_format_1_is_still_verified():
    rows = make_mixture(open_tokens, (200, AB))
    digests = rows.row_view.compute_row_digests(SAVED_ROW)
    state = {"version": 1, "next_row": SAVED_ROW, **digests._asdict()}
    restored = restore_iterator(gp.GlobalBatchIterDataset(rows, 1), state)
    assert restored.get_state() == save_state(rows)
    for key, changed in (
        ("stages", make_mixture(open_tokens, (200, {"a": 1, "b": 2}))),
        ("rows", make_mixture(lambda _, n: open_tokens("c", n), (200, AB))),
    ):
        with pytest.raises(ValueError, match=f"saved with {key}=.* has format 1"):
            restore_iterator(gp.GlobalBatchIterDataset(changed, 1), state)


def test_indexed_rows_restore_across_a_change_of_mask_paths():
    def make_batches(**mask_option):
        source = gp.TokenDataSource("a0.npy", offsets=range(0, 201, 5), **mask_option)
        rows = gp.ConcatThenSplitMapDataset(
            make_map_dataset(source),
            length_struct={"tokens": 4},
            aligned_features={"loss_mask": "tokens"} if mask_option else {},
            num_epochs=1,
        )
        return gp.GlobalBatchIterDataset(rows, 10)

    np.save("mask.npy", np.arange(200) % 2 == 0)
    plain, masked = make_batches(), make_batches(mask_paths="mask.npy")
    batch = next(restore_iterator(masked, get_state_after(plain, 2)))
    assert batch["tokens"].tolist() == list(plain)[2]["tokens"].tolist()
    assert np.array_equal(batch["loss_mask"], batch["tokens"] % 2 == 0)

"""`examples/long_run.py` trains each remaining pair once, across kills and changes."""

import collections
import itertools
import subprocess
import sys

import corpus
import numpy as np
import orbax.checkpoint as ocp

import grain_packing as gp
from tests.helpers import ROOT, run_python

SCRIPT = ROOT / "examples" / "long_run.py"
OPTIONS = ("--length", 32, "--save-every", 5)


def run_until_killed(directory, *options):
    """Kills the run after 7 of at most 12 steps. Returns its last saved `next_row`."""
    command = [sys.executable, SCRIPT, directory, *OPTIONS, "--steps", 12, *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        lines = list(itertools.islice(process.stdout, 7))
        process.kill()
    assert len(lines) == 7
    with ocp.CheckpointManager(directory / "checkpoints") as manager:
        state = manager.restore(manager.latest_step(), args=ocp.args.JsonRestore())
    return state["next_row"]


def count_pairs(spans):
    pairs = collections.Counter()
    for path, start, stop in spans:
        tokens = np.load(path)[start:stop].tolist()
        pairs.update(p for p in itertools.pairwise(tokens) if p[0] != corpus.EOS)
    return pairs


def test_every_pair_is_trained_once_unless_skipped_or_excluded(tmp_path):
    (tmp_path / "tokens").mkdir()
    tokens = np.arange(16_000) + 1000
    tokens[np.random.default_rng(0).random(len(tokens)) < 0.05] = corpus.EOS
    paths = [str(tmp_path / "tokens" / f"{index}.npy") for index in range(4)]
    for path, file_tokens in zip(paths, np.split(tokens, 4)):
        np.save(path, file_tokens)

    first_stop = run_until_killed(tmp_path, "--row-length", 8, "--batch-size", 16)
    second_stop = run_until_killed(tmp_path)
    skipped = range(second_stop + 3, second_stop + 50)
    skip_option = ("--skip-rows", skipped.start, skipped.stop)
    third_stop = run_until_killed(tmp_path, *skip_option)
    output = run_python(SCRIPT, tmp_path, *OPTIONS, *skip_option, "--exclude", "3.npy")
    assert 0 < first_stop < second_stop < skipped.stop < third_stop
    assert "next_row 500 " in output.splitlines()[-1]

    rows = gp.TokenRowsMapDataset(paths, length=32, eos_id=corpus.EOS, seed=0)
    later_spans = [s for i in range(third_stop, len(rows)) for s in rows.locate(i)]
    expected = count_pairs((path, 0, None) for path in paths)
    expected -= count_pairs(span for index in skipped for span in rows.locate(index))
    expected -= count_pairs(span for span in later_spans if span.path == paths[3])
    actual = collections.Counter()
    for path in (tmp_path / "pairs").iterdir():
        actual.update(map(tuple, np.load(path).tolist()))
    assert actual == expected
    assert set(actual.values()) == {1}
    assert 10_000 < len(actual) < 12_000

"""Runs the example scripts end to end, in subprocesses."""

import os
import re
import signal
import subprocess
import sys

import multihost
import numpy as np
import pytest
from matplotlib import image

import grain_packing as gp
from tests.helpers import ROOT, find_free_address, run_python

EXAMPLES = ROOT / "examples"


def filter_step_lines(output):
    return [line for line in output.splitlines() if line.startswith("step ")]


def test_quickstart_counts_all_bytes_and_resumes(tmp_path):
    (tmp_path / "a.txt").write_bytes("naïve\r\n\0".encode() * 5000)
    (tmp_path / "empty.txt").touch()
    for files in [], tmp_path.iterdir():
        output = run_python(EXAMPLES / "quickstart.py", *files)
        assert re.search(r"saw ([\d,]{6,}) tokens of \1 bytes", output)
        assert "batches match" in output


def test_killed_training_run_resumes_identically(tmp_path):
    script, options = EXAMPLES / "train.py", ["--steps", "80", "--save-every", "7"]
    uninterrupted = filter_step_lines(
        run_python(script, tmp_path / "uninterrupted", *options)
    )
    losses = [float(line.split()[-1]) for line in uninterrupted]
    assert np.mean(losses[-10:]) < losses[0] - 1.5

    checkpoint_directory = tmp_path / "killed"
    # The step limit is unreachable, so the process cannot exit before it is killed.
    command = [sys.executable, script, checkpoint_directory, *options]
    command += ["--steps", "1000000"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            before_kill = [process.stdout.readline().strip() for _ in range(25)]
        finally:
            process.kill()
            # The workers outlive the parent. SIGTERM lets them free shared memory.
            os.killpg(process.pid, signal.SIGTERM)
    after_resume = filter_step_lines(run_python(script, checkpoint_directory, *options))
    assert before_kill == uninterrupted[:25]
    assert 0 < len(after_resume) <= 80 - 14
    assert after_resume == uninterrupted[-len(after_resume) :]


def test_finetune_reduces_loss_with_little_padding():
    output = run_python(EXAMPLES / "finetune.py")
    losses = [float(line.split()[-1]) for line in filter_step_lines(output)]
    assert losses[-1] < losses[0] - 1.5
    assert float(re.search(r"([\d.]+)%", output)[1]) < 1


def test_windows_merge_back_into_original_tokens():
    output = run_python(EXAMPLES / "windows.py")
    first_line = output.splitlines()[0]
    assert first_line.startswith(
        "[CLS] what does a context manager do? [SEP] the with statement [SEP]"
    )
    assert first_line.endswith("[SEP]")
    assert "merge back into the tokens of 2 texts" in output


def start_hosts(checkpoint_directory, process_count, *options):
    address = find_free_address()
    script = EXAMPLES / "multihost.py"
    command = [sys.executable, script, checkpoint_directory, *options]
    command += ["--processes", process_count, "--coordinator", address, "--process"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [
        subprocess.Popen([*map(str, command), str(process_index)], **pipes)
        for process_index in range(process_count)
    ]


def parse_checksums(lines):
    return {int(line.split()[1]): list(map(int, line.split()[3:])) for line in lines}


def test_killed_job_resumes_with_new_host_count_batch_size_and_stage(tmp_path):
    hosts, before_kill = start_hosts(tmp_path / "run", 2, "--steps", 10**6), []
    try:
        for line in hosts[0].stdout:
            before_kill += filter_step_lines(line)
            if len(before_kill) == 13:
                break
    finally:
        for host in hosts:
            host.kill()
        before_kill += filter_step_lines(
            "".join(host.communicate()[0] for host in hosts)
        )
    options = "--batch-size", 12, "--weights", 1, 3, "--steps", 5
    hosts = start_hosts(tmp_path / "run", 3, *options)
    after_resume = parse_checksums(
        filter_step_lines("".join(host.communicate(timeout=300)[0] for host in hosts))
    )
    assert [host.returncode for host in hosts] == [0] * 3

    # The steps after the last checkpoint are discarded, and repeated on resume.
    saved_step = min(after_resume) - 1
    checksums_by_step = parse_checksums(before_kill) | after_resume
    actual = [
        checksum
        for step in sorted(checksums_by_step)
        for checksum in checksums_by_step[step]
    ]
    stages = [
        (8 * saved_step, {"first": 3, "second": 1}),
        (60, {"first": 1, "second": 3}),
    ]
    rows = gp.MixtureMapDataset(multihost.open_corpora(tmp_path, 256), stages)
    assert saved_step >= 5
    expected = multihost.compute_row_checksums(rows.batch(len(rows))[0]).tolist()
    assert actual[: len(rows)] == expected
    assert len(set(actual[: len(rows)])) == len(rows)
    (mismatched_host,) = start_hosts(tmp_path / "run", 1, *options, "--length", 128)
    output = mismatched_host.communicate(timeout=300)[0]
    assert "was saved with length=256, but has length=128" in output


def test_plot_packers_reproduces_documented_image(tmp_path):
    run_python(EXAMPLES / "plot_packers.py", tmp_path / "packers.png")
    actual, expected = (
        image.imread(p / "packers.png") for p in (tmp_path, ROOT / "docs")
    )
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() < 0.05


def test_packed_torch_loss_matches_unpacked():
    pytest.importorskip("torch")
    lines = run_python(EXAMPLES / "transformers_model.py").splitlines()
    packed, unpacked = (float(line.split()[-1]) for line in lines[-2:])
    assert packed == pytest.approx(unpacked, abs=1e-4)


LINEAR_ATTENTION_OPTIONS = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERT_OPTIONS = {"num_experts": 2, "num_experts_per_tok": 1}
LEAKING_MODEL_OPTIONS = {
    "qwen3_5_text": LINEAR_ATTENTION_OPTIONS,
    "qwen3_next": LINEAR_ATTENTION_OPTIONS | EXPERT_OPTIONS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 2, "mamba_chunk_size": 8},
    "bloom": {},
    "mpt": {},
}


@pytest.fixture
def torch_example():
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers_model")


def save_random_model(directory, model_type, **options):
    import transformers

    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        **options,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("model_type", LEAKING_MODEL_OPTIONS)
def test_torch_example_rejects_leaking_model(torch_example, model_type, tmp_path):
    path = save_random_model(tmp_path, model_type, **LEAKING_MODEL_OPTIONS[model_type])
    with pytest.raises(ValueError, match=r"not isolate.*max_sequences_per_bin=1"):
        torch_example.main([path])
    model = torch_example.load_model(path)
    batch = torch_example.pack_examples(max_sequences_per_bin=1)
    torch_example.check_example_isolation(model, batch)
    loss = torch_example.run_packed(model, batch).loss.item()
    assert loss == pytest.approx(torch_example.compute_unpacked_loss(model), abs=1e-5)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "mixtral", "gpt2"])
def test_torch_example_accepts_isolating_model(
    torch_example, model_type, tmp_path, capsys
):
    torch_example.main([save_random_model(tmp_path, model_type)])
    packed, unpacked = map(float, capsys.readouterr().out.split()[1::2])
    assert packed == pytest.approx(unpacked, abs=1e-4)

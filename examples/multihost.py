"""Reads a mixture on several JAX processes, and resumes with any process count.

Start one copy per process. For two on this machine:

    python examples/multihost.py checkpoints --processes 2 --process 0 &
    python examples/multihost.py checkpoints --processes 2 --process 1

Kill them, then resume with one process, a larger batch and a new stage:

    python examples/multihost.py checkpoints --batch-size 16 --weights 1 3
"""

import argparse
import tempfile
from pathlib import Path

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec

import grain_packing

CORPUS_NAMES = ("first", "second")
TOTAL_ROWS = 20_000


def open_corpora(directory, length):
    """Writes two corpora. Checkpoints hold no paths, so each process has a copy."""
    corpora = {}
    for corpus_index, name in enumerate(CORPUS_NAMES):
        texts = [path.read_bytes() for path in corpus.list_files()[corpus_index:60:2]]
        tokens = [token for text in texts for token in (*text, corpus.EOS)]
        np.save(directory / f"{name}.npy", np.array(tokens, np.uint16))
        corpora[name] = grain_packing.TokenRowsMapDataset(
            directory / f"{name}.npy",
            length=length,
            eos_id=corpus.EOS,
            seed=0,
            num_epochs=99,
        )
    return corpora


def update_stages(next_row, saved_stages, weights):
    """Ends the last stage at `next_row` and appends one, if `weights` has changed."""
    if not saved_stages:
        return [(TOTAL_ROWS, weights)]
    *completed_stages, (row_count, last_weights) = saved_stages
    if weights == last_weights:
        return saved_stages
    remaining_row_count = TOTAL_ROWS - next_row
    truncated_stage = (row_count - remaining_row_count, last_weights)
    return [*completed_stages, truncated_stage, (remaining_row_count, weights)]


def compute_row_checksums(batch):
    """Returns a checksum for each row. A placeholder for the training step."""
    weights = jnp.arange(1, batch["targets"].shape[1] + 1) ** 2
    return (batch["targets"] * batch["inputs_segment_ids"] * weights).sum(axis=1)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "checkpoints", type=Path, help="a directory shared by all processes"
    )
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)
    parser.add_argument("--coordinator", default="127.0.0.1:29500")
    parser.add_argument("--steps", type=int, default=20, help="additional steps to run")
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8, help="global batch size")
    parser.add_argument("--weights", type=float, nargs=2, default=[3, 1])
    parser.add_argument("--length", type=int, default=256, help="row length in tokens")
    return parser.parse_args()


def train(arguments, manager, corpora):
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    row_sharding = NamedSharding(mesh, PartitionSpec("data"))
    replicated = NamedSharding(mesh, PartitionSpec())
    step_fn = jax.jit(compute_row_checksums, out_shardings=replicated)

    last_step = manager.latest_step() or 0
    checkpoint = {}
    if last_step:
        checkpoint = manager.restore(last_step, args=ocp.args.JsonRestore())
    next_row = checkpoint["data"]["next_row"] if checkpoint else 0
    weights = dict(zip(CORPUS_NAMES, arguments.weights))
    stages = update_stages(next_row, checkpoint.get("stages"), weights)
    batches = iter(
        grain_packing.GlobalBatchIterDataset(
            grain_packing.MixtureMapDataset(corpora, stages),
            arguments.batch_size,
            sharding=row_sharding,
        )
    )
    if checkpoint:
        batches.set_state(checkpoint["data"])

    steps = range(last_step + 1, last_step + arguments.steps + 1)
    for step, batch in zip(steps, batches):
        checksums = step_fn(batch).tolist()
        if jax.process_index() == 0:
            print(f"step {step} rows", *checksums, flush=True)
        if step % arguments.save_every == 0:
            # Every process has the same state. Grain's `CheckpointSave` would write a
            # file per process, and restoring those requires the same process count.
            state = {"data": batches.get_state(), "stages": stages}
            manager.save(step, args=ocp.args.JsonSave(state))


def main():
    arguments = parse_arguments()
    jax.distributed.initialize(
        arguments.coordinator,
        arguments.processes,
        arguments.process,
        coordinator_bind_address=arguments.coordinator,
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        ocp.CheckpointManager(arguments.checkpoints.resolve()) as manager,
    ):
        train(arguments, manager, open_corpora(Path(directory), arguments.length))


if __name__ == "__main__":
    main()

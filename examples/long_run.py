"""Changes the row length, skips rows and excludes a file, all within one epoch.

Kill each command at any time. The next one resumes from the last checkpoint:

    python examples/long_run.py run --row-length 64 --batch-size 32
    python examples/long_run.py run
    python examples/long_run.py run --skip-rows 4000 4400
    python examples/long_run.py run --skip-rows 4000 4400 --exclude 3.npy
"""

import argparse
import itertools
from pathlib import Path

import corpus
import jax
import numpy as np
import orbax.checkpoint as ocp

import grain_packing

FILE_COUNT = 8


def write_token_files(directory):
    directory.mkdir(parents=True)
    for index in range(FILE_COUNT):
        texts = [path.read_bytes() for path in corpus.list_files()[index::FILE_COUNT]]
        tokens = [token for text in texts for token in (*text, corpus.EOS)]
        np.save(directory / f"{index}.npy", np.array(tokens, np.uint16))


def open_batches(arguments):
    token_directory = arguments.directory / "tokens"
    if not token_directory.exists():
        write_token_files(token_directory)
    # The rows have the longest length of the run, which must never change.
    rows = grain_packing.TokenRowsMapDataset(
        token_directory,
        length=arguments.length,
        eos_id=corpus.EOS,
        seed=0,
        exclude=[token_directory / name for name in arguments.exclude],
    )
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    return grain_packing.GlobalBatchIterDataset(
        rows,
        arguments.batch_size,
        sharding=jax.NamedSharding(mesh, jax.P("data")),
        row_length=arguments.row_length,
        skip_rows=list(itertools.starmap(range, arguments.skip_rows)),
    )


def record_pairs(batch, path):
    """Saves each trained (input, target) pair. A placeholder for the training step."""
    is_real = np.asarray(batch["inputs_segment_ids"]) > 0
    pairs = np.stack([batch["inputs"], batch["targets"]], axis=-1)
    np.save(path, pairs[is_real])


def train(arguments, manager):
    batches = iter(open_batches(arguments))
    last_step = manager.latest_step() or 0
    if last_step:
        batches.set_state(manager.restore(last_step, args=ocp.args.JsonRestore()))
    pair_directory = arguments.directory / "pairs"
    pair_directory.mkdir(exist_ok=True)
    for step, batch in zip(
        range(last_step + 1, last_step + arguments.steps + 1), batches
    ):
        record_pairs(batch, pair_directory / f"{step}.npy")
        state = batches.get_state()
        if step % arguments.save_every == 0:
            manager.save(step, args=ocp.args.JsonSave(state))
            manager.wait_until_finished()
        shape = batch["inputs"].shape
        print(f"step {step} next_row {state['next_row']} shape {shape}", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="for tokens and checkpoints")
    parser.add_argument("--steps", type=int, default=200, help="additional steps")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--length", type=int, default=256, help="longest row length")
    parser.add_argument("--row-length", type=int, help="row length of these steps")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument(
        "--skip-rows",
        type=int,
        nargs=2,
        action="append",
        default=[],
        metavar=("START", "STOP"),
    )
    parser.add_argument("--exclude", nargs="+", default=[], metavar="FILE_NAME")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    checkpoint_directory = arguments.directory.resolve() / "checkpoints"
    with ocp.CheckpointManager(checkpoint_directory) as manager:
        train(arguments, manager)


if __name__ == "__main__":
    main()

"""Trains a small model from a token file. Rerun it after a kill to resume."""

import argparse
import zlib
from pathlib import Path

import corpus
import grain
import jax
import model
import numpy as np
import orbax.checkpoint as ocp
from absl import flags

import grain_packing


def write_tokens(path):
    """Writes flat tokens, as nanoGPT does, with an EOS after each document."""
    paragraphs = corpus.read_paragraphs(file_count=40)
    documents = [
        np.append(corpus.tokenize(p)["tokens"], corpus.EOS) for p in paragraphs
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    np.concatenate(documents).astype(np.uint16).tofile(path)


def build_batches(path):
    source = grain_packing.TokenDataSource(path, dtype=np.uint16, eos_id=corpus.EOS)
    documents = grain.MapDataset.source(source).shuffle(seed=0).repeat()
    rows = grain_packing.ConcatThenSplitIterDataset(
        documents.map(grain_packing.NextTokenTargets("tokens")),
        length_struct={"inputs": 128},
        aligned_features={"targets": "inputs"},
        dtype_struct={"inputs": np.int32, "targets": np.int32},
    )
    prefetched = rows.batch(8).mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    return grain.experimental.device_put(prefetched, jax.devices()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoints", type=Path, help="directory for checkpoints and tokens"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()
    # Grain 0.2.17 reads a flag in `mp_prefetch`.
    flags.FLAGS.mark_as_parsed()

    token_path = arguments.checkpoints / "tokens.bin"
    write_tokens(token_path)
    state = model.init_state()
    iterator = iter(build_batches(token_path))
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=arguments.save_every, max_to_keep=2
    )
    with ocp.CheckpointManager(
        arguments.checkpoints.resolve(), options=options
    ) as manager:
        last_step = manager.latest_step() or 0
        if last_step:
            state = manager.restore(
                last_step,
                args=ocp.args.Composite(
                    state=ocp.args.StandardRestore(state),
                    data=grain.checkpoint.CheckpointRestore(iterator),
                ),
            ).state
        for step in range(last_step + 1, arguments.steps + 1):
            batch = next(iterator)
            state, loss = model.train_step(state, batch)
            checksum = zlib.crc32(np.stack(jax.tree.leaves(batch)))
            print(f"step {step} batch {checksum:08x} loss {loss:.9g}", flush=True)
            # One checkpoint holds both, so the model and the iterator stay in sync.
            manager.save(
                step,
                args=ocp.args.Composite(
                    state=ocp.args.StandardSave(state),
                    data=grain.checkpoint.CheckpointSave(iterator),
                ),
            )
    iterator.close()


if __name__ == "__main__":
    main()

"""Fine-tunes on whole prompts and completions, with the loss on completions only."""

import itertools

import corpus
import grain
import jax
import model
import numpy as np

import grain_packing
from grain_packing.jax import segment_mean

MAX_SEGMENTS = 16


def make_example(paragraph):
    """Uses the first line of `paragraph` as prompt, and the second as completion."""
    prompt, completion = (line.strip()[:60] for line in paragraph.split(b"\n")[:2])
    example = corpus.tokenize(prompt + b"\n" + completion)
    example["loss_mask"] = np.arange(len(example["tokens"])) > len(prompt)
    return example


@jax.jit
def compute_example_losses(params, batch):
    losses = model.compute_token_losses(params, batch)
    segment_ids = batch["inputs_segment_ids"]
    return segment_mean(losses, segment_ids, MAX_SEGMENTS, weights=batch["loss_mask"])


def main():
    paragraphs = [p for p in corpus.read_paragraphs(file_count=40) if b"\n" in p]
    examples = (
        grain.MapDataset.source(paragraphs)
        .shuffle(seed=0)
        .repeat()
        .map(make_example)
        .map(
            grain_packing.NextTokenTargets(
                "tokens", eos_id=corpus.EOS, loss_mask="loss_mask"
            )
        )
    )
    rows = grain_packing.BinPackIterDataset(
        examples.to_iter_dataset(),
        length_struct={"inputs": 256},
        aligned_features={"targets": "inputs", "loss_mask": "inputs"},
        max_sequences_per_bin=MAX_SEGMENTS,
    )
    print(grain_packing.summarize(rows, limit=500), end="\n\n")

    state = model.init_state()
    for step, batch in enumerate(itertools.islice(rows.batch(4), 61)):
        state, loss = model.train_step(state, batch)
        if step % 20 == 0:
            print(f"step {step} loss {loss:.3f}")
    segment_count = batch["inputs_segment_ids"][0].max()
    losses = compute_example_losses(state["params"], batch)[0, :segment_count]
    print("Per-example losses of the first row:", *(f"{x:.2f}" for x in losses))


if __name__ == "__main__":
    main()

"""Feeds packed rows to a `transformers` model. It needs torch and transformers.

It first compares the model's packed and unpacked logits, and stops if they differ:
linear attention, state-space layers, convolutions and ALiBi ignore `position_ids`.
"""

import argparse

import numpy as np
import torch
import transformers

import grain_packing

EXAMPLES = [
    {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
    {"input_ids": [9, 10, 11], "labels": [9, 10, 11]},
    {"input_ids": [12, 13, 14, 15, 16], "labels": [12, 13, 14, 15, 16]},
]
# Relative to the logits' standard deviation. Above float32's rounding error.
TOLERANCE = 1e-4


def pack_examples(**options):
    return grain_packing.pack(
        EXAMPLES,
        length_struct={"input_ids": 9},
        aligned_features={"labels": "input_ids"},
        **options,
    )


def run_packed(model, batch):
    positions = batch["input_ids_positions"]
    # The model shifts the labels itself, also across example boundaries.
    labels = np.where(positions == 0, -100, batch["labels"])
    return model(
        input_ids=torch.from_numpy(batch["input_ids"]).long(),
        position_ids=torch.from_numpy(positions).long(),
        labels=torch.from_numpy(labels).long(),
        # With a cache or an attention_mask, it would attend across examples.
        use_cache=False,
    )


def run_unpacked(model, example):
    tensors = {key: torch.tensor([values]) for key, values in example.items()}
    return model(**tensors, use_cache=False)


@torch.no_grad()
def check_example_isolation(model, batch):
    """Raises if packing changes the logits of `model`, in float32 and eval mode."""
    # Not the loss, in which errors of opposite sign cancel.
    packed = grain_packing.unpack(batch, run_packed(model, batch).logits.numpy())
    for index, example in enumerate(EXAMPLES):
        expected = run_unpacked(model, example).logits[0].numpy()
        error = np.abs(packed[index] - expected).max() / expected.std()
        if not error <= TOLERANCE:
            raise ValueError(
                f"{type(model).__name__} does not isolate packed examples: the logits "
                f"of example {index} differ from its unpacked logits by {error:.2g} "
                f"standard deviations, above {TOLERANCE=}. Train this model with one "
                "example per row: pack with max_sequences_per_bin=1."
            )


def compute_unpacked_loss(model):
    losses, label_counts = [], []
    for example in EXAMPLES:
        losses.append(run_unpacked(model, example).loss.item())
        label_counts.append(sum(label != -100 for label in example["labels"][1:]))
    return np.average(losses, weights=label_counts)


def load_model(name):
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=2, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", help="model name or directory (default: a small Llama)"
    )
    model = load_model(parser.parse_args(argv).model)
    batch = pack_examples()
    check_example_isolation(model, batch)
    print(f"packed {run_packed(model, batch).loss.item():.5f}")
    print(f"unpacked {compute_unpacked_loss(model):.5f}")


if __name__ == "__main__":
    main()

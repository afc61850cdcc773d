"""Packs real text, feeds a jitted function, saves, resumes and compares the rows."""

import argparse
import itertools
import json
from pathlib import Path

import corpus
import grain
import jax
import jax.numpy as jnp
import numpy as np

import grain_packing


@jax.jit
def count_bytes(batch):
    is_token = batch["tokens_segment_ids"] > 0
    return jnp.bincount(
        batch["tokens"].ravel(), is_token.ravel().astype(int), length=256
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: Python's sources")
    files = parser.parse_args().files or corpus.list_files()
    if invalid_paths := [str(path) for path in files if not path.is_file()]:
        parser.error(
            f"files must be existing regular files: {', '.join(invalid_paths)}"
        )

    documents = grain.MapDataset.source(files).map(Path.read_bytes).map(corpus.tokenize)
    rows = grain_packing.ConcatThenSplitIterDataset(
        documents.shuffle(seed=0).to_iter_dataset(), length_struct={"tokens": 2048}
    )
    print(grain_packing.format_rows(rows, limit=8), end="\n\n")
    print(grain_packing.summarize(rows), end="\n\n")

    batches = rows.batch(8)
    token_counts = [int(count_bytes(batch).sum()) for batch in batches]
    byte_count = sum(path.stat().st_size for path in files)
    print(
        f"The jitted function saw {sum(token_counts):,} tokens of {byte_count:,} bytes."
    )

    uninterrupted = iter(batches)
    consumed_count = len(list(itertools.islice(uninterrupted, len(token_counts) // 2)))
    state_json = json.dumps(uninterrupted.get_state())
    resumed = iter(batches)
    resumed.set_state(json.loads(state_json))
    np.testing.assert_equal(list(resumed), list(uninterrupted))
    print(
        f"Resumed after batch {consumed_count} from {len(state_json)} bytes of JSON: "
        f"the remaining {len(token_counts) - consumed_count} batches match."
    )


if __name__ == "__main__":
    main()

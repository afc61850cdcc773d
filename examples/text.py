"""Packs a Parquet file of text. It needs tokenizers 1.x and the `arrow` extra."""

import argparse
import tempfile

import corpus
import numpy as np
import pyarrow as pa
import tokenizers
from pyarrow import parquet

import grain_packing


def build_rows(path):
    tokenizer = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2").compile()

    def tokenize(element):
        return {"tokens": np.from_dlpack(tokenizer.encode(element["text"]).ids_dlpack)}

    eos_id = tokenizer.token_to_id("<|endoftext|>")
    texts = grain_packing.ParquetIterDataset(path, "text", seed=0)
    return grain_packing.ConcatThenSplitIterDataset(
        texts.map(tokenize).map(
            grain_packing.NextTokenTargets("tokens", eos_id=eos_id)
        ),
        length_struct={"inputs": 2048},
        aligned_features={"targets": "inputs"},
        dtype_struct={"inputs": np.int32, "targets": np.int32},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        help="Parquet file with a `text` column; default: Python's sources",
    )
    path = parser.parse_args().file
    with tempfile.TemporaryDirectory() as directory:
        if path is None:
            path = f"{directory}/sources.parquet"
            texts = [file.read_text("utf-8") for file in corpus.list_files()]
            parquet.write_table(pa.table({"text": texts}), path, row_group_size=20)
        print(grain_packing.summarize(build_rows(path), limit=None))


if __name__ == "__main__":
    main()

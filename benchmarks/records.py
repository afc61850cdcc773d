"""Text and records, for parents that are read element by element."""

import functools
import pydoc_data.topics

import numpy as np
import tokenizers

IS_TOKENIZERS_V0 = tokenizers.__version__.startswith("0.")


def sample_texts(lengths):
    """Returns excerpts of Python's manual, of approximately `lengths` tokens."""
    text = " ".join(pydoc_data.topics.topics.values())
    starts = np.random.default_rng(0).integers(0, len(text) - 50_000, len(lengths))
    return [text[start : start + 3 * length] for start, length in zip(starts, lengths)]


@functools.cache
def load_tokenizer():
    tokenizer = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")
    return tokenizer if IS_TOKENIZERS_V0 else tokenizer.compile()


def tokenize_record(record):
    encoding = load_tokenizer().encode(record.decode())
    if IS_TOKENIZERS_V0:
        return {"tokens": np.array(encoding.ids, np.int64)}
    return {"tokens": np.from_dlpack(encoding.ids_dlpack)}


def decode_record(record):
    return {"tokens": np.frombuffer(record, np.uint16)}

"""Tokenizes text, splits it into question-answering windows, and merges them back."""

import argparse
import pydoc_data.topics

import grain
import numpy as np
import tokenizers

import grain_packing

QUESTIONS = {"with": "What does a context manager do?", "assert": "When does it raise?"}


def load_tokenizer(name):
    """Returns a tokenizer that neither pads nor truncates."""
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer",
        default="google-bert/bert-base-uncased",
        help="a BERT-style tokenizer on Hugging Face",
    )
    tokenizer = load_tokenizer(parser.parse_args().tokenizer)
    cls_id, sep_id, pad_id = map(tokenizer.token_to_id, ["[CLS]", "[SEP]", "[PAD]"])

    def tokenize(topic):
        # The tokenizer keeps a [SEP] in the text as one token, and so do the windows.
        text = f"The {topic} statement [SEP] {pydoc_data.topics.topics[topic]}"
        context = tokenizer.encode(text, add_special_tokens=False)
        question = tokenizer.encode(QUESTIONS[topic], add_special_tokens=False)
        return {
            "ids": context.ids,
            "starts_word": [
                not tokenizer.id_to_token(i).startswith("##") for i in context.ids
            ],
            "question": question.ids,
        }

    texts = grain.MapDataset.source(list(QUESTIONS)).map(tokenize)
    windows = grain_packing.SlidingWindows(
        "ids",
        length=64,
        overlap=16,
        prefix=[cls_id, "question", sep_id],
        suffix=[sep_id],
        aligned_features=["starts_word"],
        owner="center",
        pad_value=pad_id,
    )
    batches = list(texts.to_iter_dataset().apply(windows).batch(8))
    ids, starts_word, is_owned, window_indices = (
        np.concatenate([batch[key] for batch in batches])
        for key in ("ids", "starts_word", "ids_owned", "ids_window_index")
    )
    for window in ids[:2]:
        print(tokenizer.decode(window.tolist(), skip_special_tokens=False), end="\n\n")

    # A model's per-token outputs would be merged in the same way.
    for key, outputs in ("ids", ids), ("starts_word", starts_word):
        merged = grain_packing.merge_windows(outputs, is_owned, window_indices)
        np.testing.assert_equal(merged, [np.array(text[key]) for text in texts])
    print(f"{len(ids)} windows merge back into the tokens of {len(merged)} texts.")


if __name__ == "__main__":
    main()

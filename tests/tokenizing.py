"""A `tokenizers` tokenizer that maps the word "n" to the token ID n."""

import tokenizers


def make_word_tokenizer():
    model = tokenizers.models.WordLevel({str(i): i for i in range(200)}, "0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


def format_tokens(tokens):
    return " ".join(map(str, tokens))

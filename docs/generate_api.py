"""Writes api.md from the docstrings: python docs/generate_api.py"""

import doctest
import inspect
import operator
import re
from pathlib import Path

import docstring_parser

import grain_packing

API_PATH = Path(__file__).with_name("api.md")
HEADER = """# API reference

Every name is in `grain_packing`. This page is generated from the docstrings, which \
also have examples: `help(grain_packing.BinPackIterDataset)`.
"""
# The guide and the names of each section.
SECTIONS = {
    ("Pre-training", "pretraining.md"): """
        TokenRowsMapDataset TokenRowsMapDataset.locate FileSpan MixtureMapDataset
        MixtureMapDataset.corpus_names MixtureMapDataset.locate
        MixtureMapDataset.consumed MixtureMapDataset.plan_table GlobalBatchIterDataset
    """,
    ("Packers", "packing.md"): """
        ConcatThenSplitIterDataset BinPackIterDataset ConcatThenSplitMapDataset
        BinPackMapDataset BinPackMapDataset.fingerprint BinPackMapDataset.pieces Piece
        SharedOptions measure_lengths
    """,
    ("Packing in memory", "fine-tuning.md"): "pack unpack",
    ("Sources", "data-sources.md"): """
        TokenDataSource TokenDataSource.offsets MegatronDataSource ArrowDataSource
        ParquetIterDataset read_path ReadPath ReadPath.is_columnar
    """,
    ("Transforms", "long-documents.md"): """
        NextTokenTargets SlidingWindows SlidingWindows.map_batch merge_windows Truncate
        RandomTruncate
    """,
    ("Inspection", "choosing.md"): """
        summarize Summary FeatureSummary format_rows plot_rows
    """,
    ("JAX", "attention-and-losses.md"): " ".join(
        f"jax.{name}" for name in grain_packing.jax.__all__
    ),
}


def get_object(name):
    return operator.attrgetter(name)(grain_packing)


def parse_docstring(name):
    text = inspect.getdoc(get_object(name))
    # The examples end at a blank line, and are run as doctests.
    parts = doctest.DocTestParser().parse(text)
    prose = "".join(part for part in parts if isinstance(part, str))
    return docstring_parser.parse(prose, docstring_parser.Style.GOOGLE)


def get_signature(name):
    """Returns the signature without annotations, or None if `name` is not called."""
    value = get_object(name)
    is_typed_dict = isinstance(value, type) and issubclass(value, dict)
    if is_typed_dict or not callable(value):
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return inspect.Signature(parameters)


def list_references(text):
    """Returns the public names that `text` mentions in backticks."""
    return [
        f"jax.{word}" if word in grain_packing.jax.__all__ else word
        for word in re.findall(r"`(\w+)`", text)
        if word in (*grain_packing.__all__, *grain_packing.jax.__all__)
    ]


def describe_parameter(name, parameter, visited=()):
    """Follows "As for `X`" and mentions of other names, until one describes it."""
    docstring = parse_docstring(name)
    texts = {p.arg_name.lstrip("*"): p.description for p in docstring.params}
    text = texts.get(parameter)
    if text and not text.startswith("As for "):
        return " ".join(text.split())
    for reference in list_references(text or inspect.getdoc(get_object(name))):
        if reference not in (name, *visited) and (
            description := describe_parameter(reference, parameter, (name, *visited))
        ):
            return description
    return None


def format_entry(name):
    docstring, signature = parse_docstring(name), get_signature(name)
    parts = [f"### `{name}`"]
    parameters = list(signature.parameters) if signature else []
    if signature is not None:
        parts.append(f"`{name}{signature}`")
    for paragraph in re.split(r"\n{2,}", docstring.description.strip()):
        parts.append(" ".join(paragraph.split()))
    rows = []
    documented = [parameter.arg_name.lstrip("*") for parameter in docstring.params]
    for parameter in dict.fromkeys(parameters + documented):
        description = describe_parameter(name, parameter)
        if description is None:
            raise ValueError(f"The docstring of {name} does not describe {parameter}.")
        is_attribute = signature is not None and parameter not in parameters
        label = f"`{parameter}`" + (" (attribute)" if is_attribute else "")
        rows.append(f"| {label} | {description} |")
    if rows:
        parts.append("\n".join(["| Name | Description |", "|---|---|", *rows]))
    if docstring.returns:
        parts.append(f"Returns: {' '.join(docstring.returns.description.split())}")
    return "\n\n".join(parts)


def format_reference():
    parts = [HEADER.strip()]
    for (title, guide), names in SECTIONS.items():
        parts += [f"## {title}", f"See [the guide]({guide})."]
        parts += map(format_entry, names.split())
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    API_PATH.write_text(format_reference())

"""Rejects a directory or a glob that has several splits of a Hugging Face dataset."""

import glob
import json
import os
import re

from grain_packing._src.io import urls

_SHARD_SUFFIX = r"-\d{5,}-of-\d{5,}"
# `load_dataset` caches a split in `{dataset}-{split}.arrow`, or in shards of that.
_CACHE_FILE = re.compile(r"(.+-([\w.]+))\.arrow")
# `push_to_hub` names files this way too, but so do tools whose prefix is no split.
_HUB_FILE = re.compile(
    rf"((?:train|test|validation|valid|val|dev|eval)(?:_\w+)?){_SHARD_SUFFIX}.*"
)


def check_arrow_split(paths: list[str]) -> list[str]:
    """Returns `paths`, if `load_dataset` or `save_to_disk` wrote one split of them."""
    patterns = {}
    splits_by_directory: dict[str, list[str]] = {}
    for directory, name in map(os.path.split, paths):
        parent, directory_name = os.path.split(directory)
        if directory not in splits_by_directory:
            splits_by_directory[directory] = _read_split_names(directory)
            if os.path.isfile(os.path.join(parent, "dataset_dict.json")):
                patterns[directory_name] = directory
        match = _CACHE_FILE.fullmatch(re.sub(_SHARD_SUFFIX, "", name))
        if match and match[2] in splits_by_directory[directory]:
            shard_pattern = f"{glob.escape(os.path.join(directory, match[1]))}-*.arrow"
            is_shard = match[0] != name
            patterns[match[2]] = shard_pattern if is_shard else f"{directory}/{name}"
    if len(patterns) > 1:
        raise _make_splits_error(patterns)
    return paths


def check_parquet_split(paths: list[str]) -> list[str]:
    """Returns `paths`, unless they have a training split and another one."""
    patterns = {}
    for path in paths:
        directory, name = os.path.split(urls.redact_urls(path))
        if match := _HUB_FILE.fullmatch(name):
            patterns[match[1]] = f"{directory}/{match[1]}-*"
    if len({split.startswith("train") for split in patterns}) > 1:
        raise _make_splits_error(patterns)
    return paths


def _read_split_names(directory: str) -> list[str]:
    path = os.path.join(directory, "dataset_info.json")
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        return list(json.load(file).get("splits") or ())


def _make_splits_error(patterns: dict[str, str]) -> ValueError:
    return ValueError(
        f"The files are of several splits, {sorted(patterns)}. Pass one of "
        f"{sorted(patterns.values())}, or a list of them to read more than one."
    )

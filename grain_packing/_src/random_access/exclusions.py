"""Resolves the paths and spans in `exclude` to token ranges of a corpus."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from grain_packing._src.core import arguments, errors
from grain_packing._src.core.feature_spec import Array
from grain_packing._src.core.plan import compute_offsets
from grain_packing._src.io import files, paths, urls
from grain_packing._src.sources.token_files import TokenShard


def resolve_exclusions(
    exclude: Any, shards: Sequence[TokenShard], options: files.StorageOptions
) -> Array:
    """Returns `[n, 2]` starts and stops in the concatenated tokens of `shards`."""
    sizes = list(map(len, shards))
    offsets = compute_offsets(np.array(sizes)).tolist()
    # A file may be listed more than once.
    indices_by_name: dict[str, list[int]] = {}
    for index, shard in enumerate(shards):
        indices_by_name.setdefault(shard.file.name, []).append(index)
    indices_by_path = dict(indices_by_name)
    ranges = []
    for path, *bounds in _iterate_entries(exclude):
        if path not in indices_by_path:
            names = _match_files(path, indices_by_name, options)
            indices_by_path[path] = [i for name in names for i in indices_by_name[name]]
        for index in indices_by_path[path]:
            start, stop = bounds or (0, sizes[index])
            label = f"of a span of {shards[index].file.name!r} in exclude"
            stop = arguments.check_integer(f"The stop {label}", stop, 0, sizes[index])
            start = arguments.check_integer(f"The start {label}", start, 0, stop)
            ranges.append((offsets[index] + start, offsets[index] + stop))
    return np.array(ranges, np.int64).reshape(-1, 2)


def _iterate_entries(value: Any) -> Iterator[tuple[Any, ...]]:
    """Yields `(path,)` or `(path, start, stop)` for each entry of nested lists."""
    if paths.is_path(value):
        yield (os.fspath(value),)
    elif _is_span(value):
        yield os.fspath(value[0]), *value[1:]
    elif isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        for item in value:
            yield from _iterate_entries(item)
    else:
        raise ValueError(
            f"exclude has {urls.redact_urls(repr(value)):.200}. Pass a list of paths "
            "and FileSpan(path, start, stop). For row i, pass its locate(i)."
        )


def _is_span(value: Any) -> bool:
    # JSON stores a `FileSpan` as a list.
    is_triple = isinstance(value, tuple | list) and len(value) == 3
    return is_triple and paths.is_path(value[0]) and isinstance(value[1], Number)


def _match_files(
    path: str, file_names: Mapping[str, Any], options: files.StorageOptions
) -> list[str]:
    """Returns those of `file_names` that a path, a glob or a directory names."""

    def select_names(candidates: list[str]) -> list[str]:
        names = (
            urls.Url.parse(name, options).name if urls.is_url(name) else name
            for name in candidates
        )
        return [name for name in names if name in file_names]

    matches = select_names([paths.to_absolute(path)])
    if not matches:
        suffixes = sorted({os.path.splitext(name)[1] for name in file_names})
        naming = paths.FileNaming(tuple(suffixes))
        with contextlib.suppress(errors.MissingFileError):
            matches = select_names(paths.expand_paths("exclude", path, naming, options))
    if not matches:
        raise ValueError(
            f"exclude has {urls.redact_urls(path)!r}, which matches no file in paths: "
            f"{files.describe_files(list(file_names))}. Pass a path as locate returns "
            "it, and keep the excluded file in paths."
        )
    return matches

"""Expands the paths, globs and directories that users pass into a list of files."""

import fnmatch
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from grain_packing._src.core import errors
from grain_packing._src.io import files, remote, urls
from grain_packing._src.io.files import StorageOptions

_WILDCARD = re.compile(r"[*?[]")
# Written next to the data by Spark and similar tools. No wildcard matches them.
_MARKER_NAMES = frozenset(["_SUCCESS", "_metadata", "_common_metadata", "_temporary"])

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]


class FileNaming(NamedTuple):
    """How a format names its files.

    Attributes:
        suffixes: A directory expands to its files with these suffixes.
        select_files: Takes the sorted files from a glob, a directory, a set or a
            generator, and returns those to read.
        has_prefixes: Whether a path without a suffix names one file for each suffix.
    """

    suffixes: tuple[str, ...]
    select_files: Callable[[list[str]], list[str]] = list
    has_prefixes: bool = False


class FileList(NamedTuple):
    """The result of expanding an argument.

    Attributes:
        paths: One or more files. Local paths are absolute, for other processes.
        listed_urls: Every URL in the listings that were requested, matched or not.
    """

    paths: list[str]
    listed_urls: Set[str]

    def may_have_sibling(self, path: str, sibling: str) -> bool:
        """Returns False if the listing that has `path` does not have `sibling`."""
        return sibling in self.listed_urls or path not in self.listed_urls


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_unordered(paths: Any) -> bool:
    """Returns whether the order of `paths` may differ between processes."""
    return isinstance(paths, Iterator | set | frozenset)


def expand_paths(
    argument_name: str, paths: Any, naming: FileNaming, options: StorageOptions
) -> list[str]:
    """Returns the files of `paths`, for a caller that opens none of them."""
    return open_paths(argument_name, paths, naming, options, lambda found: found.paths)


def open_paths[T](
    argument_name: str,
    paths: Any,
    naming: FileNaming,
    options: StorageOptions,
    open_files: Callable[[FileList], T],
) -> T:
    """Expands `paths`, and returns the result of `open_files` for them.

    A URL that looks like a file, such as Spark's directory `t.parquet`, is listed only
    if it is missing. So opening files costs no listing.
    """
    is_single = is_path(paths) or not isinstance(paths, Iterable)
    path_list = [paths] if is_single else list(paths)
    if not path_list or not all(map(is_path, path_list)):
        raise ValueError(
            f"{argument_name} must be a path, a glob or a non-empty list of them, but "
            f"is {urls.redact_urls(repr(path_list)):.200}."
        )
    entries = list(map(to_absolute, path_list))
    expansion = _Expansion(argument_name, entries, is_unordered(paths), naming, options)
    for entry in dict.fromkeys(entries):
        has_suffix = urls.split_query(entry)[0].endswith(naming.suffixes)
        expansion.expand_entry(entry, may_list=is_single and not has_suffix)
    try:
        return open_files(expansion.collect_files())
    except errors.MissingFileError:
        if not expansion.expand_missing_urls():
            raise
    return open_files(expansion.collect_files())


class _Expansion:
    """The files that the entries of one argument match."""

    def __init__(
        self,
        argument_name: str,
        entries: list[str],
        is_unordered: bool,
        naming: FileNaming,
        options: StorageOptions,
    ) -> None:
        self._argument_name = argument_name
        self._entries = entries
        self._is_unordered = is_unordered
        self._naming = naming
        self._options = options
        # An entry that is not a key names one file.
        self._matches: dict[str, list[str]] = {}
        self._listed_urls: set[str] = set()

    def expand_entry(self, entry: str, may_list: bool) -> bool:
        """Returns whether `entry` is a glob or a directory, and records its files."""
        suffixes = self._naming.suffixes
        if urls.is_url(entry):
            matches, listed_urls = _expand_url(entry, suffixes, self._options, may_list)
            self._listed_urls.update(listed_urls)
        else:
            matches = _expand_local_path(entry, suffixes)
        if matches is None:
            return False
        self._matches[entry] = self._naming.select_files(sorted(matches))
        if not self._matches[entry]:
            raise errors.MissingFileError(
                f"No file matches {urls.redact_urls(entry)!r}. A directory expands to "
                f"its files that end in {' or '.join(suffixes)}."
            )
        return True

    def expand_missing_urls(self) -> bool:
        """Lists each URL that is not a file. Returns whether any is a directory."""
        literal_urls = [
            entry
            for entry in dict.fromkeys(self._entries)
            if urls.is_url(entry) and not urls.is_http(entry)
            if entry not in self._matches
        ]
        opened = files.open_optional_files(literal_urls, self._options)
        missing_urls = [url for url, file in zip(literal_urls, opened) if file is None]
        expand_entry = functools.partial(self.expand_entry, may_list=True)
        return any(files.map_paths(expand_entry, missing_urls))

    def collect_files(self) -> FileList:
        self._check_distinct_files()
        paths = []
        for entry in self._entries:
            paths += self._matches.get(entry, [entry])
        if self._is_unordered:
            paths = self._naming.select_files(sorted(paths))
        return FileList(paths, self._listed_urls)

    def _check_distinct_files(self) -> None:
        """Rejects a file that is named twice, unless a list repeats the same entry."""
        entries = self._entries if self._is_unordered else dict.fromkeys(self._entries)
        resolve_directory = functools.cache(os.path.realpath)
        origins: dict[str, tuple[str, str]] = {}
        for entry in entries:
            for path in self._list_entry_files(entry):
                target = _resolve_links(path, resolve_directory)
                if target in origins and not _is_empty_file(target):
                    raise self._make_duplicate_error(origins[target], (path, entry))
                origins[target] = path, entry

    def _list_entry_files(self, entry: str) -> list[str]:
        base, query = urls.split_query(entry)
        suffixes = self._naming.suffixes
        if entry in self._matches:
            return self._matches[entry]
        if self._naming.has_prefixes and not base.endswith(suffixes):
            return [base + suffix + query for suffix in suffixes]
        return [entry]

    def _make_duplicate_error(self, *origins: tuple[str, str]) -> ValueError:
        first, second = (
            repr(urls.redact_urls(path))
            + ("" if path == entry else f" from {urls.redact_urls(entry)!r}")
            for path, entry in origins
        )
        return ValueError(
            f"{self._argument_name} has one file twice, as {first} and as {second}. "
            "Pass paths that do not overlap, also through symbolic links. To read a "
            "file more than once, repeat the same path or glob in a list."
        )


def _resolve_links(path: str, resolve_directory: Callable[[str], str]) -> str:
    """Like `os.path.realpath`, with one system call for most files."""
    if urls.is_url(path):
        return path
    if os.path.islink(path):
        return os.path.realpath(path)
    directory, name = os.path.split(path)
    return os.path.join(resolve_directory(directory), name)


def _is_empty_file(path: str) -> bool:
    # A content-addressed cache, such as Hugging Face's, links all empty files to one.
    return os.path.isfile(path) and not os.path.getsize(path)


def to_absolute(path: Path) -> str:
    text = os.fspath(path).removeprefix("file://")
    return text if urls.is_url(text) else os.path.abspath(text)


def _expand_local_path(path: str, suffixes: tuple[str, ...]) -> list[str] | None:
    """Returns the files of a glob or a directory, or None if `path` is neither."""
    # A Megatron prefix names its files, even if a directory has the same name.
    if any(os.path.isfile(path + suffix) for suffix in ("", *suffixes)):
        return None
    if os.path.isdir(path):
        return _list_data_files(path, suffixes)
    if not _WILDCARD.search(path):
        return None
    excluded_names = _MARKER_NAMES.difference(path.split(os.sep))
    paths = set()
    for match in glob.glob(path, recursive=True):
        if excluded_names.isdisjoint(match.split(os.sep)):
            is_directory = os.path.isdir(match)
            paths.update(_list_data_files(match, suffixes) if is_directory else [match])
    return list(paths) or glob.glob(path + suffixes[0], recursive=True)


def _list_data_files(directory: str, suffixes: tuple[str, ...]) -> list[str]:
    def raise_error(error: OSError) -> None:
        raise error

    paths = []
    for parent, _, names in os.walk(directory, onerror=raise_error, followlinks=True):
        paths += [os.path.join(parent, name) for name in names]
    prefix = os.path.join(directory, "")
    return [
        path
        for path in paths
        if _is_data_file(path.removeprefix(prefix).split(os.sep), suffixes)
    ]


def _expand_url(
    path: str, suffixes: tuple[str, ...], options: StorageOptions, may_list: bool
) -> tuple[list[str] | None, list[str]]:
    """Returns what `_expand_local_path` would, and every URL that was listed.

    Only with `may_list` can a literal be a directory.
    """
    base, query = urls.split_query(path)
    url = urls.Url.parse(path, options)
    if urls.is_http(path):
        if "*" in base:
            raise ValueError(
                f"{url.name!r} is a glob, but HTTP cannot list files. Pass a list of "
                "URLs."
            )
        return None, []
    pattern = list(filter(None, url.key.split("/")))
    is_literal = not (_WILDCARD.search(url.key) or base.endswith("/") or not pattern)
    if is_literal and not may_list:
        return None, []
    prefix = itertools.takewhile(lambda part: not _WILDCARD.search(part), pattern)
    try:
        keys = remote.list_keys(url._replace(key="/".join(prefix)))
    except errors.StorageError:
        # The credentials may permit reading a file, but not listing.
        if is_literal:
            return None, []
        raise
    root = base.removesuffix(url.key).rstrip("/")
    listed_urls = [f"{root}/{key}{query}" for key in keys]
    matches = [
        listed_url
        for key, listed_url in zip(keys, listed_urls)
        if _is_match(pattern, key.split("/"), suffixes)
    ]
    return (None if is_literal and not matches else matches), listed_urls


def _is_match(pattern: list[str], parts: list[str], suffixes: tuple[str, ...]) -> bool:
    """Returns whether `pattern` matches the file `parts`, or a directory with it."""
    if not pattern or not parts:
        return not pattern and _is_data_file(parts, suffixes)
    is_hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if is_hidden or (parts[0] in _MARKER_NAMES and parts[0] != pattern[0]):
        return False
    if pattern[0] == "**":
        is_match_here = _is_match(pattern[1:] or ["*"], parts, suffixes)
        return is_match_here or _is_match(pattern, parts[1:], suffixes)
    if len(pattern) == len(parts) == 1:
        name_patterns = (pattern[0], pattern[0] + suffixes[0])
        return any(fnmatch.fnmatchcase(parts[0], name) for name in name_patterns)
    is_first_match = fnmatch.fnmatchcase(parts[0], pattern[0])
    return is_first_match and _is_match(pattern[1:], parts[1:], suffixes)


def _is_data_file(parts: Sequence[str], suffixes: tuple[str, ...]) -> bool:
    # Spark and similar tools prefix metadata and incomplete files with "_" or ".".
    is_hidden = any(part.startswith((".", "_")) and "=" not in part for part in parts)
    return not is_hidden and parts[-1].endswith(suffixes)

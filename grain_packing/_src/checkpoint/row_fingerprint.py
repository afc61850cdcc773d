"""The fingerprint of the rows before some index, and how two fingerprints differ."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from grain_packing._src.core import fingerprints
from grain_packing._src.core.concurrency import locked_cached_property

_MAX_VALUE_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class RowFingerprint:
    """The configuration and a data sample of one dataset, and of those that it joins.

    Attributes:
        fields: JSON values, by the name under which a mismatch is reported.
        corpora: If rows have come from several datasets, the fingerprint of each.
        labels: The names of corpora that stand in for their whole mixture, since no
            other has given a row yet. They appear in errors, but are not saved.
    """

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    corpora: Mapping[str, "RowFingerprint"] = dataclasses.field(default_factory=dict)
    labels: tuple[str, ...] = ()

    @classmethod
    def from_json_value(cls, value: Any) -> Self:
        fields, corpora = value
        parsed = {name: cls.from_json_value(v) for name, v in corpora.items()}
        return cls(dict(fields), parsed)

    @locked_cached_property
    def text(self) -> str:
        """JSON of `[fields, corpora]`. An unchanged corpus is not encoded again."""
        entries = (f"{json.dumps(k)}: {v.text}" for k, v in self.corpora.items())
        return f"[{json.dumps(self.fields)}, {{{', '.join(entries)}}}]"

    def add_fields(self, fields: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, fields={**self.fields, **fields})


def iterate_differences(
    saved: RowFingerprint, current: RowFingerprint, path: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yields a clause for each field that differs, in the corpus at `path` or below."""
    path = (*path, *current.labels)
    subject = f"corpus {'/'.join(path)!r}" if path else "the dataset"
    for name in _list_comparable_fields(saved, current):
        if name == fingerprints.SAMPLE_FIELD:
            differences = _compare_samples(saved.fields, current.fields)
        else:
            differences = _compare_values(name, saved.fields, current.fields)
        for saved_text, current_text in differences:
            yield f"{subject} was saved with {saved_text}, but has {current_text}"
    # Corpora come and go only with a field of their mixture, which is reported above.
    for name, saved_corpus in saved.corpora.items():
        if name in current.corpora:
            corpus_path = (*path, name)
            yield from iterate_differences(
                saved_corpus, current.corpora[name], corpus_path
            )


def _list_comparable_fields(
    saved: RowFingerprint, current: RowFingerprint
) -> list[str]:
    if bool(saved.corpora) != bool(current.corpora):
        # The fields of the single corpus have no counterpart, and would only distract.
        return list((saved if saved.corpora else current).fields)
    return list({**saved.fields, **current.fields})


def _compare_values(
    name: str, saved: Mapping[str, Any], current: Mapping[str, Any], key: Any = None
) -> Iterator[tuple[str, str]]:
    """Compares the entries at `key`, or else at `name`. Dicts are compared by entry."""
    key = name if key is None else key
    saved_value, current_value = saved.get(key), current.get(key)
    if isinstance(saved_value, dict) and isinstance(current_value, dict):
        for entry in saved_value | current_value:
            entry_name = f"{name}[{entry!r}]"
            yield from _compare_values(entry_name, saved_value, current_value, entry)
    elif saved_value != current_value:
        yield _format_entry(name, saved, key), _format_entry(name, current, key)


def _format_entry(name: str, values: Mapping[str, Any], key: str) -> str:
    if key not in values:
        return f"no {name}"
    return f"{name}={values[key]!r:.{_MAX_VALUE_LENGTH}}"


def _compare_samples(
    saved: Mapping[str, Any], current: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yields the first difference among the rows that both have sampled."""
    saved_digests = saved.get(fingerprints.SAMPLE_FIELD, "").split()
    current_digests = current.get(fingerprints.SAMPLE_FIELD, "").split()
    for position, digests in enumerate(zip(saved_digests, current_digests)):
        if digests[0] != digests[1] and fingerprints.SKIPPED_SAMPLE not in digests:
            name = f"row_{fingerprints.get_sampled_row(position)}_digest"
            yield f"{name}={digests[0]!r}", f"{name}={digests[1]!r}"
            return

"""Token-by-token reference packing, and Hypothesis strategies for its inputs."""

import numpy as np
from hypothesis import strategies as st

from grain_packing import BOSHandling


def concat_split(elements, max_waiting=1024, **options):
    """Returns the expected rows of concat-then-split for `elements` and `options`.

    With `split_full_length_features=False`, full-length elements are queued behind
    the open row, which is closed once `max_waiting` of them are queued.
    """
    row_lengths = options["length_struct"]
    meta_features = options.get("meta_features", ())
    packed_features = [name for name in row_lengths if name not in meta_features]
    max_segments = options.get("max_sequences_per_bin") or np.inf
    rows, open_row, queued_rows = [], [], []

    def flush_rows():
        rows.extend(row for row in [open_row.copy(), *queued_rows] if row)
        open_row.clear()
        queued_rows.clear()

    def get_capacity(name):
        return row_lengths[name] - sum(len(spans[name]) for _, spans in open_row)

    for element in elements:
        remaining = {
            name: range(len(np.atleast_1d(element[name]))) for name in row_lengths
        }
        if not any(remaining[name] for name in packed_features):
            continue
        max_excess = max(
            len(remaining[name]) - row_lengths[name] for name in row_lengths
        )
        if not options.get("split_full_length_features", True) and max_excess == 0:
            queued_rows.append([(element, remaining)])
            if len(queued_rows) == max_waiting:
                flush_rows()
            continue
        while True:
            if len(open_row) < max_segments and all(
                len(remaining[m]) <= get_capacity(m) for m in meta_features
            ):
                spans = {
                    name: remaining[name][: get_capacity(name)] for name in row_lengths
                }
                if any(spans[name] for name in packed_features):
                    open_row.append((element, spans))
                remaining = remaining | {
                    name: remaining[name][len(spans[name]) :]
                    for name in packed_features
                }
            if not any(remaining[name] for name in packed_features):
                break
            flush_rows()
    flush_rows()
    return [_build_row(row, packed_features, options) for row in rows]


def _build_row(pieces, packed_features, options):
    """Builds one row from `pieces`, a list of `(element, {feature: offset range})`."""
    row = {}
    reference_features = {name: name for name in options["length_struct"]}
    reference_features |= options.get("aligned_features", {})
    for name, reference_feature in reference_features.items():
        values, segment_ids, positions = [], [], []
        for segment_id, (element, spans) in enumerate(pieces, 1):
            for position, offset in enumerate(spans[reference_feature]):
                is_bos = position == 0 and name in options.get("bos_features", ())
                token = np.atleast_1d(element[name])[offset]
                values.append(options["bos_token_id"] if is_bos else token)
                segment_ids.append(segment_id)
                positions.append(
                    offset if options.get("continue_positions") else position
                )
        padding_length = options["length_struct"][reference_feature] - len(values)
        padding = options.get("padding_struct", {}).get(name, 0)
        row[name] = np.array(values + [padding] * padding_length, np.int32)
        if name in packed_features:
            row[f"{name}_segment_ids"] = np.array(
                segment_ids + [0] * padding_length, np.int32
            )
            row[f"{name}_positions"] = np.array(
                positions + [0] * padding_length, np.int32
            )
    return row


@st.composite
def packing_cases(draw):
    """Draws elements and the options common to all packers."""
    names = ["a", "b", "c"][: draw(st.integers(1, 3))]
    row_lengths = {name: draw(st.integers(1, 8)) for name in names}
    has_equal_lengths = draw(st.booleans())
    if has_equal_lengths:
        row_lengths = dict.fromkeys(names, row_lengths["a"])
    options = {"length_struct": row_lengths}
    meta_type = draw(st.sampled_from([None, "scalar", "list"]))
    if meta_type:
        options["length_struct"] = {"m": draw(st.integers(1, 6))} | row_lengths
        options["meta_features"] = ["m"]
    if draw(st.booleans()):
        options["aligned_features"] = {"mask": names[-1]}
    if draw(st.booleans()):
        options["padding_struct"] = {"a": -1}
    if draw(st.booleans()):
        options["max_sequences_per_bin"] = draw(st.integers(1, 5))
    options["continue_positions"] = draw(st.booleans())

    tokens = iter(range(100, 10**6))

    def take_tokens(count):
        return np.array([next(tokens) for _ in range(count)], np.int32)

    max_length = draw(st.sampled_from([2, 5, 20]))
    elements = []
    for _ in range(draw(st.integers(0, 30))):
        length = draw(st.integers(0, max_length))
        element = {
            name: take_tokens(
                length
                if has_equal_lengths and draw(st.integers(0, 20)) < 20
                else draw(st.integers(0, max_length))
            )
            for name in names
        }
        if meta_type == "scalar":
            element["m"] = take_tokens(1)[0]
        elif meta_type:
            element["m"] = take_tokens(
                draw(st.integers(0, options["length_struct"]["m"]))
            )
        if "aligned_features" in options:
            element["mask"] = -element[names[-1]]
        elements.append(element)
    return elements, options


@st.composite
def concat_split_cases(draw):
    elements, options = draw(packing_cases())
    options["split_full_length_features"] = draw(st.booleans())
    if draw(st.booleans()):
        options["bos_handling"] = BOSHandling.REPLACE_FIRST_TOKEN_WITH_BOS
        options["bos_features"], options["bos_token_id"] = ["a"], 99
    return elements, options


@st.composite
def bin_pack_cases(draw):
    elements, options = draw(packing_cases())
    options["overlong"] = draw(st.sampled_from(["split", "truncate", "drop"]))
    options["seed"] = draw(st.integers(0, 3))
    if draw(st.booleans()):
        options["pack_alignment_struct"] = {"a": draw(st.integers(1, 5))}
    return elements, options


def assert_bin_packed(rows, elements, options):
    """Checks that `rows` contain each expected piece once, unsplit and aligned."""
    row_lengths = options["length_struct"]
    meta_features = options.get("meta_features", ())
    packed_features = [name for name in row_lengths if name not in meta_features]
    expected_pieces = []
    for element in elements:
        piece_count = max(
            -(-len(element[name]) // row_lengths[name]) for name in packed_features
        )
        if piece_count > 1 and options["overlong"] != "split":
            piece_count = int(options["overlong"] == "truncate")
        for piece_index in range(piece_count):
            spans = {}
            for name in packed_features:
                offsets = range(len(element[name]))
                start = piece_index * row_lengths[name]
                spans[name] = offsets[start : start + row_lengths[name]]
            expected_pieces.append((element, spans))
    pieces_by_tokens = {}
    for element, spans in expected_pieces:
        tokens = []
        for name in packed_features:
            tokens += map(int, element[name][list(spans[name])])
        pieces_by_tokens[tuple(tokens)] = element, spans
    for row in rows:
        segment_count = max(
            row[f"{name}_segment_ids"].max() for name in packed_features
        )
        max_segments = options.get("max_sequences_per_bin") or segment_count
        assert 1 <= segment_count <= max_segments
        pieces = []
        for segment_id in range(1, segment_count + 1):
            tokens = []
            for name in packed_features:
                tokens += row[name][row[f"{name}_segment_ids"] == segment_id].tolist()
            pieces.append(pieces_by_tokens.pop(tuple(tokens)))
        for element, spans in pieces:
            spans |= {m: range(len(np.atleast_1d(element[m]))) for m in meta_features}
        expected_row = _build_row(pieces, packed_features, options)
        assert expected_row.keys() == row.keys()
        for name, alignment in options.get("pack_alignment_struct", {}).items():
            _align_segments(expected_row, name, alignment, options)
        for key in row:
            assert row[key].tolist() == expected_row[key].tolist(), key
    assert not pieces_by_tokens


def _align_segments(row, name, alignment, options):
    """Moves each segment of feature `name` to the next multiple of `alignment`."""
    segment_ids = row[f"{name}_segment_ids"]
    target_indices = []
    for index in np.flatnonzero(segment_ids):
        next_index = target_indices[-1] + 1 if target_indices else 0
        is_same_segment = index and segment_ids[index] == segment_ids[index - 1]
        target_indices.append(
            next_index if is_same_segment else -(-next_index // alignment) * alignment
        )
    aligned_features = [
        feature
        for feature, reference_feature in options.get("aligned_features", {}).items()
        if reference_feature == name
    ]
    for key in [name, *aligned_features, f"{name}_segment_ids", f"{name}_positions"]:
        values = row[key][: len(target_indices)]
        row[key] = np.full_like(
            segment_ids, options.get("padding_struct", {}).get(key, 0)
        )
        row[key][target_indices] = values

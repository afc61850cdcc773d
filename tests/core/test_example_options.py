"""`example_id` and `broadcast_features`, in all four packers."""

import numpy as np
import pytest

import grain_packing as gp
from tests.helpers import (
    assert_resumes_exactly,
    bin_pack,
    make_map_dataset,
    make_random_documents,
)

OPTIONS = {"example_id": "id", "broadcast_features": {"reward": "x"}}
EXAMPLES = [
    example | {"id": 2**40 + i, "reward": i / 2}
    for i, example in enumerate(make_random_documents(40, 20))
]
LENGTHS = {"x": np.array([len(example["x"]) for example in EXAMPLES])}
PACKERS = {
    gp.ConcatThenSplitIterDataset: {},
    gp.BinPackIterDataset: {"overlong": "split", "num_packing_bins": 4},
    gp.ConcatThenSplitMapDataset: {"lengths": LENGTHS},
    gp.BinPackMapDataset: {"overlong": "split", "lengths": LENGTHS},
}


def pack_examples(packer, examples=EXAMPLES, options=OPTIONS):
    return packer(
        make_map_dataset(examples), length_struct={"x": 8}, **PACKERS[packer], **options
    )


@pytest.mark.parametrize("packer", PACKERS)
def test_tokens_have_example_id_offset_and_broadcast_value(packer):
    rows = list(pack_examples(packer))
    for row in rows:
        labels = zip(row["x_example_ids"], row["x_example_offsets"], row["reward"])
        for token, segment_id, label in zip(row["x"], row["x_segment_ids"], labels):
            if segment_id:
                example = EXAMPLES[label[0] - 2**40]
                assert (token, label[2]) == (example["x"][label[1]], example["reward"])
            else:
                assert label == (-1, 0, 0)
    assert any(row["x_example_offsets"][0] > row["x_positions"][0] for row in rows)


@pytest.mark.parametrize("packer", PACKERS)
def test_options_leave_other_features_unchanged(packer):
    baseline = pack_examples(packer, [{"x": example["x"]} for example in EXAMPLES], {})
    for row, expected in zip(pack_examples(packer), baseline, strict=True):
        assert row.keys() - expected.keys() == {
            "reward",
            "x_example_ids",
            "x_example_offsets",
        }
        np.testing.assert_equal({key: row[key] for key in expected}, expected)


@pytest.mark.parametrize("packer", list(PACKERS)[:2])
def test_resumes_with_example_options(packer):
    assert_resumes_exactly(pack_examples(packer), step=3)


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"id": -1}, "'id' of element 3 is -1"),
        ({"id": 1.5}, "'id' of element 3 is 1.5"),
        ({"reward": [1.0, 2.0]}, "'reward' of element 3 has 2 values"),
    ],
)
def test_invalid_value_error_reports_element_index(packer, overrides, pattern):
    examples = [*EXAMPLES[:3], EXAMPLES[3] | overrides, *EXAMPLES[4:]]
    with pytest.raises(ValueError, match=pattern):
        list(pack_examples(packer, examples))


@pytest.mark.parametrize("name", ["id", "reward"])
def test_rejects_id_or_broadcast_feature_in_length_struct(name):
    with pytest.raises(ValueError, match="Remove it from length_struct"):
        bin_pack(EXAMPLES, {"x": 8, name: 8}, **OPTIONS)


@pytest.mark.parametrize(("meta_length", "warning_count"), [(1, 1), (64, 0)])
def test_warns_once_if_meta_length_closes_rows_early(
    caplog, meta_length, warning_count
):
    examples = [{"x": [1] * 8, "id": i} for i in range(3000)]
    for packer in PACKERS:
        caplog.clear()
        options = {
            "length_struct": {"x": 128, "id": meta_length},
            "meta_features": ["id"],
        }
        if "lengths" in PACKERS[packer]:
            options["lengths"] = gp.measure_lengths(
                make_map_dataset(examples), ["x", "id"]
            )
        list(packer(make_map_dataset(examples), **options))
        assert caplog.text.count("closes rows") == warning_count, packer

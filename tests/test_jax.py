"""Tests the JAX helpers through the attention kernels and losses that consume them."""

import functools

import jax
import jax.numpy as jnp
import model
import numpy as np
import optax
import pytest
from jax import export
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from grain_packing import NextTokenTargets
from grain_packing.jax import (
    attention_mask,
    cu_seqlens,
    segment_lengths_and_offsets,
    segment_mean,
    segment_sum,
)
from tests.helpers import (
    bin_pack,
    concat_split,
    make_documents,
    make_map_dataset,
    run_python,
)

# Padding at the end, between aligned segments, everywhere, and nowhere.
IDS = np.array(
    [[1, 1, 2, 3, 0, 0], [1, 0, 2, 2, 0, 0], [0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 2]]
)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    "pack",
    [
        functools.partial(concat_split, length={"inputs": 40}),
        functools.partial(bin_pack, length={"inputs": 12}),
        functools.partial(
            bin_pack, length={"inputs": 16}, pack_alignment_struct={"inputs": 4}
        ),
    ],
)
def test_packed_loss_and_gradients_match_unpacked(pack):
    rng = np.random.default_rng(0)
    # The small vocabulary makes 0 a common real token.
    elements = [
        {"x": rng.integers(0, 4, n), "loss_mask": np.arange(n) > 1}
        for n in (7, 3, 7, 3, 7)
    ]
    examples = make_map_dataset(elements).map(
        NextTokenTargets("x", eos_id=4, loss_mask="loss_mask")
    )
    aligned = {"targets": "inputs", "loss_mask": "inputs"}
    (batch,) = pack(examples, aligned_features=aligned).batch(99)
    assert (batch["inputs_segment_ids"] == 0).any()

    @jax.jit
    def compute_example_loss(params, example):
        size = len(example["inputs"])
        positions, causal = jnp.arange(size)[None], jnp.tri(size, dtype=bool)
        tokens = example["inputs"][None]
        logits = model.compute_logits(params, tokens, positions, causal)[0]
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits, example["targets"]
        )
        return losses @ example["loss_mask"]

    def compute_unpacked_loss(params):
        token_count = sum(example["loss_mask"].sum() for example in examples)
        losses = (compute_example_loss(params, example) for example in examples)
        return sum(losses) / token_count

    params = model.init_params()
    packed = jax.jit(jax.value_and_grad(model.compute_loss))(params, batch)
    expected = jax.jit(jax.value_and_grad(compute_unpacked_loss))(params)
    for packed_leaf, expected_leaf in zip(*map(jax.tree.leaves, (packed, expected))):
        np.testing.assert_allclose(
            packed_leaf, expected_leaf, atol=1e-5, rtol=1e-4, equal_nan=False
        )


@pytest.mark.parametrize("causal", [True, False])
def test_padding_stays_finite_with_infinite_mask_value(causal):
    def compute_loss(scores):
        masked = jnp.where(attention_mask(IDS, causal=causal), scores, -jnp.inf)
        return (jax.nn.softmax(masked) ** 2).sum()

    value, gradient = jax.jit(jax.value_and_grad(compute_loss))(
        sample_normal(0, 4, 1, 6, 6)
    )
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("causal", [True, False])
def test_packed_cross_attention_matches_unpacked(causal):
    query_ids, key_ids = (
        np.array([[1, 1, 2, 2, 2, 0]]),
        np.array([[1, 1, 1, 1, 2, 2, 2, 0]]),
    )
    q, k, v = (
        sample_normal(0, 1, 6, 2, 4),
        sample_normal(1, 1, 8, 2, 4),
        sample_normal(2, 1, 8, 2, 4),
    )
    mask = jax.jit(attention_mask, static_argnames="causal")(
        query_ids, key_ids, causal=causal
    )
    assert (mask.shape, mask.dtype) == ((1, 1, 6, 8), bool)
    packed = jax.nn.dot_product_attention(q, k, v, mask=mask)
    for segment in (1, 2):
        is_segment_key = key_ids == segment
        expected = jax.nn.dot_product_attention(
            q[query_ids == segment],
            k[is_segment_key],
            v[is_segment_key],
            is_causal=causal,
        )
        np.testing.assert_allclose(packed[query_ids == segment], expected, atol=1e-5)


def test_splash_attention_accepts_segment_ids():
    (row,) = bin_pack(make_documents([100, 30, 90]), 256)
    ids = jnp.asarray(row["x_segment_ids"])
    q, k, v = (sample_normal(seed, 1, 256, 128) / 3 for seed in range(3))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((256, 256))]), interpret=True
    )
    actual = kernel(q, k, v, segment_ids=splash.SegmentIds(ids, ids))
    expected = jax.nn.dot_product_attention(
        *(x[:, :, None] for x in (q, k, v)), mask=attention_mask(ids[None]), scale=1
    )
    np.testing.assert_allclose(actual, expected[:, :, 0], atol=1e-4, equal_nan=False)


def test_computes_segment_lengths_and_offsets():
    lengths, offsets = jax.jit(segment_lengths_and_offsets, static_argnums=1)(IDS, 3)
    assert lengths.dtype == offsets.dtype == np.int32
    assert lengths.tolist() == [[2, 1, 1], [1, 2, -1], [-1, -1, -1], [5, 1, -1]]
    assert offsets.tolist() == [[0, 2, 3, -1], [0, 2, -1, -1], [-1] * 4, [0, 5, -1, -1]]


def get_cudnn_segments(ids, lengths, offsets):
    """Returns the flat token indices of each segment that JAX passes to cuDNN."""
    query = np.zeros((*ids.shape, 1, 1))
    sizes, _, starts, _ = cudnn._fix_seqlen_offsets(
        lengths, lengths, offsets, offsets, query, query
    )
    assert (sizes >= 0).all()
    spans = zip(starts.ravel(), sizes.ravel())
    return [list(range(start, start + size)) for start, size in spans if size]


def test_cudnn_offsets_select_each_segment():
    segments = get_cudnn_segments(IDS, *segment_lengths_and_offsets(IDS, 4))
    assert segments == [[0, 1], [2], [3], [6], [8, 9], [18, 19, 20, 21, 22], [23]]


def test_segments_missing_on_one_side_keep_their_index():
    lengths, offsets = segment_lengths_and_offsets(
        np.array([[1, 1, 3, 0]]), 5, paired_segment_ids=np.array([[1, 2, 3, 4]])
    )
    assert lengths.tolist() == [[2, 0, 1, 0, -1]]
    assert offsets.tolist() == [[0, 2, 2, 3, -1, -1]]


def test_cu_seqlens_cover_every_token():
    boundaries = jax.jit(cu_seqlens, static_argnums=1)(IDS, 3)
    assert boundaries.dtype == np.int32
    assert boundaries.tolist() == [0, 2, 3, 4, 6, 7, 8, 10, 12, 18, 23] + [24] * 18


@pytest.mark.parametrize("function", [cu_seqlens, segment_lengths_and_offsets])
def test_rejects_rows_exceeding_max_segments(function):
    message = "3 segments, but max_segments is 2"
    with pytest.raises(ValueError, match=message):
        function(IDS, 2)
    with_limit = functools.partial(function, max_segments=2)
    for compiled, ids in (
        (jax.jit(with_limit), IDS),
        (jax.jit(jax.vmap(with_limit)), IDS[None]),
    ):
        with pytest.raises(Exception, match=message):
            jax.block_until_ready(compiled(ids))


@pytest.mark.parametrize("mesh", ["Explicit", "Explicit set_mesh", "Auto"])
def test_sharded_results_match_single_device(mesh):
    assert run_python("-m", "tests.on_meshes", *mesh.split()).endswith("all equal\n")


@pytest.mark.parametrize("function", [cu_seqlens, segment_lengths_and_offsets])
def test_export_requires_check_disabled(function):
    def export_step(check):
        step = jax.jit(functools.partial(function, max_segments=3, check=check))
        return export.export(step)(jnp.asarray(IDS))

    actual = export_step(check=False).call(jnp.asarray(IDS))
    jax.tree.map(np.testing.assert_array_equal, actual, function(IDS, 3))
    with pytest.raises(NotImplementedError, match="callback"):
        export_step(check=True)


def test_cudnn_treats_single_segment_rows_as_packed():
    ids = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 1]])
    lengths, offsets = segment_lengths_and_offsets(ids, 1)
    assert cudnn.get_max_seg_per_batch(offsets) > 1
    assert get_cudnn_segments(ids, lengths, offsets) == [[0, 1], [7, 8]]
    with pytest.raises(ValueError, match="max_segments is 1"):
        segment_lengths_and_offsets(IDS[1:2], 1)


def test_kv_segment_ids_requires_explicit_causal():
    with pytest.raises(ValueError, match="causal=False for cross-attention"):
        attention_mask(IDS, IDS)


def test_bidirectional_tokens_attend_within_their_segment():
    ids = np.array([[1, 1, 1, 2, 2, 0]])
    prefixes = np.array([[True, True, False, True, True, False]])
    assert attention_mask(ids, bidirectional=prefixes)[0, 0].astype(int).tolist() == [
        [1, 1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0],
        [0, 0, 0, 1, 1, 0],
        [0, 0, 0, 1, 1, 0],
        [0, 0, 0, 0, 0, 1],
    ]
    image_mask = attention_mask(np.ones((1, 4), int), bidirectional=[[1, 1, 2, 2]])
    assert image_mask[0, 0].sum(axis=1).tolist() == [2, 2, 4, 4]
    with pytest.raises(ValueError, match=r"bidirectional has shape \(1, 2\)"):
        attention_mask(ids, bidirectional=prefixes[:, :2])


def test_segment_sum_ignores_padding_and_applies_weights():
    values = np.where(IDS > 0, np.arange(6.0), np.nan)
    assert segment_sum(values, IDS, 3).tolist() == [
        [1, 2, 3],
        [0, 5, 0],
        [0, 0, 0],
        [10, 5, 0],
    ]
    weights = np.broadcast_to([0, 3, 1, 0, 0, 0], IDS.shape)
    assert segment_sum(values, IDS, 3, weights=weights)[3].tolist() == [5, 0, 0]


def test_segment_mean_ignores_padding_and_applies_weights():
    values = np.where(IDS > 0, np.arange(6.0), np.nan)
    means = jax.jit(segment_mean, static_argnums=2)(values, IDS, 3)
    assert means.tolist() == [[0.5, 2, 3], [0, 2.5, 0], [0, 0, 0], [2, 5, 0]]
    weights = np.broadcast_to([0, 3, 1, 0, 0, 0], IDS.shape)
    weighted = segment_mean(values[..., None] * [1, 2], IDS, 3, weights=weights)
    assert weighted[3].tolist() == [[1.25, 2.5], [0, 0], [0, 0]]
    gradient = jax.grad(lambda v: segment_mean(v, IDS, 3).sum())(values)
    assert gradient[0].tolist() == [0.5, 0.5, 1, 1, 0, 0]


def test_segment_mean_sums_in_float32_and_returns_nan_on_overflow():
    ones = jnp.ones((1, 4096), jnp.bfloat16)
    assert segment_mean(ones * 3, ones.astype(int), 1).tolist() == [[3]]
    is_nan = np.isnan(segment_mean(IDS, IDS, 2))
    assert is_nan.tolist() == [[True] * 2] + [[False] * 2] * 3


@pytest.mark.parametrize("ids", [IDS[0], IDS * 1.0])
def test_rejects_unbatched_or_non_integer_segment_ids(ids):
    with pytest.raises(ValueError, match=r"shape \[B, L\]"):
        attention_mask(ids)

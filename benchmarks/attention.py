"""Checks and times attention kernels on packed rows. It needs a Hopper or newer GPU.

`--only varlen` also needs torch, whose variable-length attention takes `cu_seqlens`.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import grain_packing as gp
from benchmarks import timing
from benchmarks.segments import compute_attention_fractions, pack_segment_ids
from benchmarks.workloads import run_benchmarks
from grain_packing.jax import attention_mask, cu_seqlens, segment_lengths_and_offsets

# The block of Llama 3 8B.
HEAD_COUNT, KV_HEAD_COUNT, HEAD_SIZE, MLP_SIZE = 32, 8, 128, 14336
WIDTH = HEAD_COUNT * HEAD_SIZE
ROW_LENGTHS = (8192, 32768)


def attend_packed(query, key, value, ids, max_segments):
    lengths, offsets = segment_lengths_and_offsets(ids, max_segments)
    return cudnn.dot_product_attention(
        query,
        key,
        value,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=query.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
    )


def attend_dense(query, key, value, ids, implementation="xla"):
    return jax.nn.dot_product_attention(
        query, key, value, mask=attention_mask(ids), implementation=implementation
    )


def make_layouts(row_length=1024):
    """Returns segment IDs by name, for each kind of row that the packers give."""
    lengths = np.random.default_rng(0).integers(1, row_length // 2, 13)
    examples = [{"x": np.ones(length, np.int32)} for length in [1, *lengths]]

    def pack_ids(**options):
        batch = gp.pack(examples, length_struct={"x": row_length}, **options)
        return batch["x_segment_ids"]

    padded_ids = pack_ids()
    return {
        "full": pack_segment_ids(lengths, row_length),
        "padded": padded_ids,
        "aligned": pack_ids(pack_alignment_struct={"x": 64}),
        "one segment": pack_ids(max_sequences_per_bin=1),
        "empty rows": np.insert(padded_ids, [0, 2, len(padded_ids)], 0, axis=0),
        "only empty rows": np.zeros_like(padded_ids),
    }


def sample_inputs(ids):
    """Returns a query, key, value and output gradient, in bfloat16."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(*ids.shape, n, HEAD_SIZE)) for n in (4, 2, 2, 4)]
    # As under a masked loss.
    arrays[-1][ids == 0] = 0
    return [array.astype(jnp.bfloat16) for array in arrays]


def differentiate(attend, ids, query, key, value, output_gradient):
    """Returns the output, and the gradients of the query, key and value."""
    output, backward = jax.vjp(functools.partial(attend, ids=ids), query, key, value)
    return output, *backward(output_gradient)


def poison_free_memory():
    """Leaves NaN in freed device memory, to expose outputs that are not written."""
    sizes = [2**exponent for exponent in range(16, 28) for _ in range(8)]
    jax.block_until_ready([jnp.full(size, jnp.nan, jnp.bfloat16) for size in sizes])


def run_cudnn(ids, inputs):
    attend = functools.partial(attend_packed, max_segments=max(1, ids.max()))
    step = jax.jit(functools.partial(differentiate, attend)).lower(ids, *inputs)
    compiled_step = step.compile()
    poison_free_memory()
    return compiled_step(ids, *inputs)


def run_varlen(ids, inputs):
    import torch
    from torch.nn.attention.varlen import varlen_attn

    *qkv, output_gradient = (
        torch.tensor(np.float32(x)).flatten(0, 1).to("cuda", torch.bfloat16)
        for x in inputs
    )
    query, key, value = (x.requires_grad_() for x in qkv)
    boundaries = torch.tensor(np.array(cu_seqlens(ids, max(1, ids.max())))).cuda()
    output = varlen_attn(
        query,
        *(x.repeat_interleave(2, dim=1) for x in (key, value)),
        *(boundaries, boundaries, ids.shape[1], ids.shape[1]),
        window_size=(-1, 0),
    )
    results = output, *torch.autograd.grad(output, qkv, output_gradient)
    return [x.detach().float().unflatten(0, ids.shape).cpu().numpy() for x in results]


def compare_with_dense_mask(run_kernel, ids):
    """Returns the relative errors of the output and of the three gradients.

    The reference is the dense mask in float32. An error is NaN if any value is not
    finite, on padding too. Otherwise the output on padding is ignored.
    """
    inputs = sample_inputs(ids)
    actual = [np.float32(x) for x in run_kernel(ids, inputs)]
    reference = jax.jit(functools.partial(differentiate, attend_dense))
    with jax.default_matmul_precision("highest"):
        expected = [np.array(x) for x in reference(ids, *map(np.float32, inputs))]
    is_real = (ids > 0)[..., None, None]
    actual[0], expected[0] = actual[0] * is_real, expected[0] * is_real
    return [
        np.linalg.norm(a - e) / max(np.linalg.norm(e), 1)
        for a, e in zip(actual, expected)
    ]


def print_errors(title, run_kernel):
    timing.print_header(
        f"{title}: relative error", ["Rows", "output", "dQ", "dK", "dV"]
    )
    for name, ids in make_layouts().items():
        errors = compare_with_dense_mask(run_kernel, ids)
        timing.print_row(name, *(f"{error:.4f}" for error in errors))


def measure_cudnn(_workloads):
    version = cudnn.check_cudnn_version()
    print_errors(f"cuDNN {version} on {jax.devices()[0].device_kind}", run_cudnn)


def measure_varlen(_workloads):
    print_errors("torch's varlen_attn", run_varlen)


def init_block():
    shapes = {
        "qkv": (WIDTH, (HEAD_COUNT + 2 * KV_HEAD_COUNT) * HEAD_SIZE),
        "out": (WIDTH, WIDTH),
        "up": (WIDTH, 2 * MLP_SIZE),
        "down": (MLP_SIZE, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {
        name: jax.random.normal(key, shape, jnp.bfloat16) / shape[0] ** 0.5
        for key, (name, shape) in zip(keys, shapes.items())
    }


def compute_block_loss(attend, params, x, ids):
    heads = (jax.nn.standardize(x) @ params["qkv"]).reshape(*ids.shape, -1, HEAD_SIZE)
    qkv = jnp.split(heads, [HEAD_COUNT, HEAD_COUNT + KV_HEAD_COUNT], axis=2)
    x += attend(*qkv, ids).reshape(x.shape) @ params["out"]
    gate, up = jnp.split(jax.nn.standardize(x) @ params["up"], 2, axis=-1)
    x += (jax.nn.silu(gate) * up) @ params["down"]
    return (jnp.float32(x) ** 2).mean()


def time_block(attend, row_ids):
    """Returns the seconds of a forward and backward pass per row, and its memory.

    The seconds are NaN if the memory, in bytes, exceeds the device's.
    """
    params = init_block()
    shape = (1, row_ids.shape[1], WIDTH)
    x = jax.random.normal(jax.random.key(1), shape, jnp.bfloat16)
    step = jax.value_and_grad(functools.partial(compute_block_loss, attend), (0, 1))
    step = jax.jit(step).lower(params, x, row_ids[:1]).compile()
    byte_count = step.memory_analysis().temp_size_in_bytes
    if byte_count > 0.9 * jax.devices()[0].memory_stats()["bytes_limit"]:
        return np.full(len(row_ids), np.nan), byte_count

    def run_step(ids):
        jax.block_until_ready(step(params, x, ids))

    jobs = [functools.partial(run_step, jnp.asarray(ids[None])) for ids in row_ids]
    return np.array(timing.time_jobs(*jobs, round_count=3)), byte_count


def format_cost(seconds, byte_count):
    milliseconds = seconds.mean() * 1e3
    duration = "out of memory" if np.isnan(milliseconds) else f"{milliseconds:.1f} ms"
    return f"{duration}, {byte_count / 2**30:.1f} GiB"


def measure_block(workloads):
    timing.print_header(
        "One block, forward and backward: mean time per row, and temporary memory",
        ["Workload", "L", "M", "packed cuDNN", "mask, cuDNN", "mask, XLA"],
    )
    lengths_by_name = workloads.sample_lengths("web", "long")
    for name, row_length in itertools.product(lengths_by_name, ROW_LENGTHS):
        row_ids = pack_segment_ids(lengths_by_name[name], row_length)[:8]
        kernels = [
            functools.partial(attend_packed, max_segments=row_ids.max()),
            functools.partial(attend_dense, implementation="cudnn"),
            attend_dense,
        ]
        costs = [format_cost(*time_block(attend, row_ids)) for attend in kernels]
        timing.print_row(name, row_length, row_ids.max(), *costs)


def measure_fit(workloads):
    timing.print_header(
        "Fit of a row's time to t * (1 + r * sum(segment_length²) / L²)",
        ["Workload", "L", "t", "r", "largest residual"],
    )
    lengths_by_name = workloads.sample_lengths("long")
    for name, row_length in itertools.product(lengths_by_name, ROW_LENGTHS):
        row_ids = pack_segment_ids(lengths_by_name[name], row_length)[:32]
        attend = functools.partial(attend_packed, max_segments=row_ids.max())
        seconds, _ = time_block(attend, row_ids)
        fractions = compute_attention_fractions(row_ids)
        slope, intercept = np.polyfit(fractions, seconds, 1)
        residuals = np.polyval([slope, intercept], fractions) / seconds - 1
        timing.print_row(
            name,
            row_length,
            f"{intercept * 1e3:.1f} ms",
            f"{slope / intercept:.2f}",
            f"{np.abs(residuals).max():.1%}",
        )


def measure_max_segments(_workloads):
    segment_limits = (8, 32, 128)
    timing.print_header(
        "The same block on a row of 8 equal segments, by max_segments",
        ["L", *segment_limits],
    )
    for row_length in ROW_LENGTHS:
        row_ids = pack_segment_ids([row_length // 8] * 8, row_length)
        kernels = [
            functools.partial(attend_packed, max_segments=limit)
            for limit in segment_limits
        ]
        costs = [format_cost(*time_block(attend, row_ids)) for attend in kernels]
        timing.print_row(row_length, *costs)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        measure_cudnn,
        measure_varlen,
        measure_block,
        measure_fit,
        measure_max_segments,
        peers=["jax"],
    )

"""A small transformer language model that reads packed rows."""

import corpus
import jax
import jax.numpy as jnp
import optax

from grain_packing.jax import attention_mask

WIDTH, HEAD_COUNT, LAYER_COUNT = 64, 4, 2
OPTIMIZER = optax.adam(3e-3)


def init_params(seed=0):
    keys = iter(jax.random.split(jax.random.key(seed), 2 + 4 * LAYER_COUNT))

    def init_matrix(input_size, output_size):
        matrix = jax.random.normal(next(keys), (input_size, output_size))
        return matrix / input_size**0.5

    return {
        "embed": init_matrix(corpus.VOCABULARY_SIZE, WIDTH) * 8,
        "unembed": init_matrix(WIDTH, corpus.VOCABULARY_SIZE),
        "layers": [
            {
                "qkv": init_matrix(WIDTH, 3 * WIDTH),
                "out": init_matrix(WIDTH, WIDTH),
                "up": init_matrix(WIDTH, 4 * WIDTH),
                "down": init_matrix(4 * WIDTH, WIDTH),
            }
            for _ in range(LAYER_COUNT)
        ],
    }


def compute_logits(params, tokens, positions, mask):
    angles = positions[..., None] * 1000 ** -jnp.linspace(0, 1, WIDTH // 2)
    x = params["embed"][tokens] + jnp.dstack([jnp.sin(angles), jnp.cos(angles)])
    for layer in params["layers"]:
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(
            *tokens.shape, 3, HEAD_COUNT, -1
        )
        attention = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), mask=mask)
        x += attention.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(x) @ params["unembed"]


def compute_token_losses(params, batch):
    mask = attention_mask(batch["inputs_segment_ids"])
    logits = compute_logits(params, batch["inputs"], batch["inputs_positions"], mask)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])


def compute_loss(params, batch):
    # Identify padding by segment ID, not by token ID: 0 is a valid token.
    weights = (batch["inputs_segment_ids"] > 0) * batch.get("loss_mask", 1)
    losses = compute_token_losses(params, batch)
    return (losses * weights).sum() / jnp.maximum(weights.sum(), 1)


def init_state():
    params = init_params()
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


@jax.jit
def train_step(state, batch):
    loss, gradients = jax.value_and_grad(compute_loss)(state["params"], batch)
    updates, optimizer_state = OPTIMIZER.update(gradients, state["optimizer"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer_state}, loss

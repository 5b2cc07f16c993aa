"""A small causal transformer, as plain functions of a dict of arrays."""

import jax
import jax.numpy as jnp
import optax

import jaxlm_data as jd

WIDTH, HEADS, LAYERS = 64, 4, 2


def init(key: jax.Array, vocab_size: int) -> dict:
    shapes = {"embed": (vocab_size, WIDTH)}
    for i in range(LAYERS):
        shapes |= {f"qkv{i}": (WIDTH, 3 * WIDTH), f"out{i}": (WIDTH, WIDTH)}
        shapes |= {f"up{i}": (WIDTH, 4 * WIDTH), f"down{i}": (4 * WIDTH, WIDTH)}
    keys = jax.random.split(key, len(shapes))
    return {n: 0.05 * jax.random.normal(k, shapes[n]) for n, k in zip(shapes, keys, strict=True)}


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 1000.0 ** -(jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def hidden_states(params: dict, batch: dict) -> jax.Array:
    tokens = batch["tokens"]
    positions = batch.get("positions", jnp.arange(tokens.shape[-1]))
    visible = jd.causal_mask(batch.get("segment_ids", jnp.ones_like(tokens)))
    x = jnp.take(params["embed"], tokens, axis=0)
    for i in range(LAYERS):
        qkv = (jax.nn.standardize(x) @ params[f"qkv{i}"]).reshape(*tokens.shape, 3 * HEADS, -1)
        q, k, v = jnp.split(qkv, 3, axis=-2)
        q, k = rotate(q, positions), rotate(k, positions)
        x += (
            jax.nn.dot_product_attention(q, k, v, mask=visible).reshape(x.shape) @ params[f"out{i}"]
        )
        x += jax.nn.gelu(jax.nn.standardize(x) @ params[f"up{i}"]) @ params[f"down{i}"]
    return jax.nn.standardize(x)


def token_losses(params: dict, batch: dict) -> jax.Array:
    """Returns the loss of each slot, and 0 where `mask` is 0."""
    logits = hidden_states(params, batch) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]) * batch["mask"]

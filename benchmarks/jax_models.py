"""Two of the workloads written in JAX, as functions of the torch models' own weights."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from torch import nn

Arrays = dict[str, Any]
# Gives the loss from the weights, the inputs and a random key. Without a key, dropout is off.
Loss = Callable[[Arrays, Arrays, Any], Any]


def _cross_entropy(logits: Any, labels: Any) -> Any:
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def mlp(model: nn.Module) -> Loss:
    layers = [name for name, member in model.named_modules() if isinstance(member, nn.Linear)]

    def loss(weights: Arrays, inputs: Arrays, _key: Any) -> Any:
        h = inputs["x"]
        for name in layers:
            h = h @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
            h = h if name == layers[-1] else jax.nn.relu(h)
        return _cross_entropy(h, inputs["labels"])

    return loss


def gpt2(model: nn.Module) -> Loss:
    config: Any = model.config

    def loss(weights: Arrays, inputs: Arrays, key: Any) -> Any:
        weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        rows, length = inputs["input_ids"].shape
        draws = itertools.count()

        def dropout(x: Any, rate: float) -> Any:
            if key is None:
                return x
            is_kept = jax.random.bernoulli(jax.random.fold_in(key, next(draws)), 1 - rate, x.shape)
            return jnp.where(is_kept, x / (1 - rate), 0)

        def linear(name: str, x: Any) -> Any:
            return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def norm(name: str, x: Any) -> Any:
            x = jax.nn.standardize(x, epsilon=config.layer_norm_epsilon)
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def attention(name: str, x: Any) -> Any:
            """Spelled out, since jax.nn.dot_product_attention has no dropout."""
            packed = linear(f"{name}.c_attn", x).reshape(rows, length, 3, config.n_head, -1)
            q, k, v = packed.transpose(2, 0, 3, 1, 4)
            scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
            shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
            mixed = dropout(shares, config.attn_pdrop) @ v
            return linear(f"{name}.c_proj", mixed.swapaxes(1, 2).reshape(x.shape))

        h = weights["wte.weight"][inputs["input_ids"]] + weights["wpe.weight"][:length]
        h = dropout(h, config.embd_pdrop).reshape(rows * length, -1)
        for layer in (f"h.{index}" for index in range(config.n_layer)):
            h += dropout(attention(f"{layer}.attn", norm(f"{layer}.ln_1", h)), config.resid_pdrop)
            wide = jax.nn.gelu(linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", h)))
            h += dropout(linear(f"{layer}.mlp.c_proj", wide), config.resid_pdrop)
        # The last position has no next token.
        h = norm("ln_f", h).reshape(rows, length, -1)[:, :-1].reshape(-1, config.n_embd)
        return _cross_entropy(h @ weights["wte.weight"].T, inputs["labels"][:, 1:].ravel())

    return loss


MODELS: dict[str, Callable[[nn.Module], Loss]] = {"mlp": mlp, "gpt2": gpt2}

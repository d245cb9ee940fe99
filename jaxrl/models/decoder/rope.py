"""Rotary position embedding (Su et al. 2021), with each way of stretching it to a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Waves = Float[np.ndarray, " half"]
Settings = Mapping[str, Any]
Rotation = tuple[Float[Array, "rows length 1 half"], Float[Array, "rows length 1 half"]]


class Rope(NamedTuple):
    """The frequency of each pair of a head's dimensions."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    """Multiplies both queries and keys."""


def rotation(positions: Int[Array, "rows length"], frequencies: tuple[float, ...]) -> Rotation:
    """The cosines and sines at each position."""
    angles = positions[..., None, None] * jnp.array(frequencies, jnp.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "rows length heads dim"], by: Rotation) -> Float[Array, "rows length heads dim"]:
    """Rotates dimension `i` with dimension `i + dim / 2`, as transformers does."""
    cos, sin = by
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def read_rope(settings: Settings, head_dim: int) -> Rope:
    """What transformers' `rope_parameters` describe. Their `rope_type` is one of `UNSTRETCHED`."""
    kind = settings["rope_type"]
    frequencies = float(settings["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    kept = UNSTRETCHED[kind](settings, frequencies)
    stretched = frequencies * (kept + (1 - kept) / settings.get("factor", 1))
    return Rope(tuple(stretched.tolist()), _yarn_amplitude(settings) if kind == "yarn" else 1.0)


def _llama3(settings: Settings, frequencies: Waves) -> Waves:
    turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    return np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])


def _yarn(settings: Settings, frequencies: Waves) -> Waves:
    """The share of each frequency that YaRN keeps, which is linear in the wave's index (Peng et al. 2023)."""
    half = len(frequencies)
    turns = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
    wavelengths = settings["original_max_position_embeddings"] / turns
    first, last = half * np.log(wavelengths / (2 * math.pi)) / math.log(settings["rope_theta"])
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * half - 1)
    return 1 - np.clip((np.arange(half) - first) / (last - first or 1e-3), 0, 1)


def _yarn_amplitude(settings: Settings) -> float:
    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth


# For each `rope_type`, how far each wave keeps its frequency: fast ones do, and slow ones are divided by `factor`.
UNSTRETCHED: dict[str, Callable[[Settings, Waves], Waves]] = {
    "default": lambda _, frequencies: np.ones_like(frequencies),
    "linear": lambda _, frequencies: np.zeros_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}

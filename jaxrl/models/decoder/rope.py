"""Rotary position embedding (Su et al. 2021), with each way of stretching it to a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Waves = Float[np.ndarray, " half"]
Settings = Mapping[str, Any]


class Rope(NamedTuple):
    """The frequency of each pair of a head's dimensions. Dimensions beyond those pairs are not rotated."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    """Multiplies both queries and keys."""
    original_length: int | None = None
    """The context before it was stretched, for the next two."""
    long_frequencies: tuple[float, ...] | None = None
    """LongRoPE's, for sequences that are longer than that."""
    query_growth: float = 0.0
    """Queries grow by this times the logarithm of how many such contexts they lie in."""
    axes: tuple[int, ...] = ()
    """If positions have several axes, the one with which each pair turns."""

    def for_length(self, length: int) -> "Rope":
        """The rope for sequences of up to `length` tokens."""
        if self.long_frequencies and self.original_length and length > self.original_length:
            return self._replace(frequencies=self.long_frequencies)
        return self


class Rotation(NamedTuple):
    """A rope at some positions."""

    cos: Float[Array, "rows length 1 half"]
    sin: Float[Array, "rows length 1 half"]
    query_scale: Float[Array, "rows length 1 1"] | None


def rotation(
    positions: Int[Array, "rows length"], rope: Rope, offsets: Int[Array, "rows length axes"] | None = None
) -> Rotation:
    """At `positions`, with any `offsets` along each of the rope's axes."""
    positions = positions[..., None, None]
    along_axes = positions if offsets is None else positions + offsets[:, :, None, np.array(rope.axes)]
    angles = along_axes * jnp.array(rope.frequencies, jnp.float32)
    growth = None
    if rope.query_growth and rope.original_length:
        growth = 1 + rope.query_growth * jnp.log1p(positions // rope.original_length)
    return Rotation(jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude, growth)


def rotate(
    x: Float[Array, "rows length heads dim"], by: Rotation, scale: float | Float[Array, "rows length 1 1"] = 1.0
) -> Float[Array, "rows length heads dim"]:
    """Rotates dimension `i` with dimension `i + half`, as transformers does, and scales all of them, in float32."""
    cos, sin, half = by.cos * scale, by.sin * scale, by.cos.shape[-1]
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, rest.astype(jnp.float32) * scale]
    return jnp.concatenate(parts, axis=-1).astype(x.dtype)


def read_rope(settings: Settings, head_dim: int, max_positions: int) -> Rope:
    """What transformers' `rope_parameters` describe. Their `rope_type` is one of `ROPE_TYPES`."""
    kind = settings["rope_type"]
    rotated = int(head_dim * (settings.get("partial_rotary_factor") or 1))
    # `proportional` pairs the dimensions of the whole head, and stops the slow waves.
    paired = head_dim if kind == "proportional" else rotated
    frequencies = float(settings["rope_theta"]) ** (-np.arange(0, paired, 2) / paired)
    if kind == "proportional":
        frequencies[rotated // 2 :] = 0
    if kind == "longrope":
        return _longrope(settings, frequencies, max_positions)
    kept = _UNSTRETCHED[kind](settings, frequencies)
    stretched = frequencies * (kept + (1 - kept) / settings.get("factor", 1))
    return Rope(tuple(stretched.tolist()), _yarn_amplitude(settings) if kind == "yarn" else 1.0)


def _longrope(settings: Settings, frequencies: Waves, max_positions: int) -> Rope:
    """Each wave has a factor of its own for short sequences, and one for long (Ding et al. 2024)."""
    original = settings["original_max_position_embeddings"]
    factor = max(settings.get("factor") or max_positions / original, 1)
    amplitude = settings.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(original))
    short, long = (tuple((frequencies / settings[key]).tolist()) for key in ("short_factor", "long_factor"))
    return Rope(short, amplitude, original, long)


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
_UNSTRETCHED: dict[str, Callable[[Settings, Waves], Waves]] = {
    "default": lambda _, frequencies: np.ones_like(frequencies),
    "linear": lambda _, frequencies: np.zeros_like(frequencies),
    "proportional": lambda _, frequencies: np.zeros_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}
ROPE_TYPES = [*_UNSTRETCHED, "longrope"]

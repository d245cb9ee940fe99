"""Completions with their rewards, as the hosts exchange them and as a checkpoint holds them."""

import io
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8

from jaxrl.inference.completions import Completions, no_images
from jaxrl.objectives.grpo.turns.images import ImageCodec


class Verdict(TypedDict):
    """One host's share of the groups, judged. It is plain JSON."""

    rewards: list[list[float | None]]
    """For each function or model, a reward for each completion."""
    logged: list[tuple[str, float]]
    samples: list[dict[str, Any]]
    tool_counts: NotRequired[list[Sequence[int]]]
    """With tools, the `ToolCounts` of each completion."""
    answers: NotRequired[list[Any]]
    """Each completion as text or messages, until the reward models have scored it."""
    observations: NotRequired[list[list[Any]]]
    """With an environment, what `reset` added to the prompt of each completion of each group."""


class Judged(NamedTuple):
    """One round of sampling."""

    completions: Completions
    verdicts: list[Verdict]


def rewards_in(verdicts: Sequence[Verdict]) -> Float[np.ndarray, "functions completions"]:
    """NaN where a reward does not apply."""
    return np.concatenate([np.array(each["rewards"], float) for each in verdicts], axis=1)


def select_groups(rounds: Sequence[Judged], indices: Int[np.ndarray, " prompts"]) -> Judged:
    """The completions and rewards of those groups, which are numbered through all rounds."""
    fields = zip(*(each.completions for each in rounds), strict=True)
    completions = Completions(*(np.concatenate(arrays)[indices] for arrays in fields))
    rewards = rewards_in([verdict for each in rounds for verdict in each.verdicts])
    chosen = rewards.reshape(len(rewards), -1, completions.lengths.shape[1])[:, indices]
    return Judged(completions, [Verdict(rewards=chosen.reshape(len(rewards), -1).tolist(), logged=[], samples=[])])


def to_bytes(rounds: Sequence[Judged]) -> bytes:
    arrays: dict[str, Any] = {}
    for number, (completions, verdicts) in enumerate(rounds):
        own = completions._asdict() | {"verdicts": json.dumps(verdicts).encode()}
        # Only a rollout's first step reads them, and a checkpoint comes after it.
        del own["routes"]
        own["images"] = _images_to_bytes(completions.images)
        arrays |= {_prefix(number) + name: value for name, value in own.items()}
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def from_bytes(contents: bytes) -> list[Judged]:
    arrays = dict(np.load(io.BytesIO(contents)))
    # A rollout that was stored without it has only sampled tokens.
    arrays.setdefault("sampled", np.arange(arrays["tokens"].shape[-1]) < arrays["lengths"][..., None])
    rounds: list[Judged] = []
    while f"{(prefix := _prefix(len(rounds)))}verdicts" in arrays:
        arrays[f"{prefix}routes"] = np.zeros((*arrays[f"{prefix}tokens"].shape, 0), np.uint16)
        arrays[f"{prefix}images"] = _images_from_bytes(arrays.get(f"{prefix}images"), arrays[f"{prefix}lengths"].shape)
        completions = Completions(*(arrays[prefix + name] for name in Completions._fields))
        rounds.append(Judged(completions, json.loads(arrays[f"{prefix}verdicts"].item())))
    return rounds


def _images_to_bytes(images: Shaped[np.ndarray, "prompts group"]) -> UInt8[np.ndarray, " bytes"]:
    codec = ImageCodec()
    return np.frombuffer(json.dumps([codec.write(own) for own in images.flat]).encode(), np.uint8)


def _images_from_bytes(
    stored: UInt8[np.ndarray, " bytes"] | None, shape: tuple[int, ...]
) -> Shaped[np.ndarray, "prompts group"]:
    """A rollout that was stored without them has none."""
    codec, images = ImageCodec(), no_images(shape)
    if stored is not None:
        for place, written in zip(np.ndindex(shape), json.loads(stored.tobytes()), strict=True):
            images[place] = codec.read(written)
    return images


def _prefix(number: int) -> str:
    return f"round_{number}_" if number else ""

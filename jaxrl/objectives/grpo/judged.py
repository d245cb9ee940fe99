"""Completions with their rewards, as the hosts exchange them and as a checkpoint holds them."""

import io
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from jaxtyping import Float, Int

from jaxrl.inference.completions import Completions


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
    observations: NotRequired[list[list[str]]]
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
        completions = Completions(*(arrays[prefix + name] for name in Completions._fields))
        rounds.append(Judged(completions, json.loads(arrays[f"{prefix}verdicts"].item())))
    return rounds


def _prefix(number: int) -> str:
    return f"round_{number}_" if number else ""

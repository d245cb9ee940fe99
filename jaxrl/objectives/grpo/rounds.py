"""The rounds of one rollout. In each, the model samples a group for each prompt, and every host judges a share."""

import functools
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxrl.data.example import Example
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host
from jaxrl.errors import RunError
from jaxrl.inference.completions import Completions
from jaxrl.models.base import Params
from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.grpo.judge import Judge
from jaxrl.objectives.grpo.judged import Judged, Verdict
from jaxrl.objectives.grpo.rewards.share import Share
from jaxrl.objectives.grpo.sampling import GroupSampler, SamplerInputs
from jaxrl.objectives.rollout import Rollout, RolloutSeconds


@dataclass
class Rounds:
    """Every host makes the same calls, and gets the same results."""

    sampler: GroupSampler
    features: SharedFeatures | None
    judge: Judge
    params: Params
    state: TrainerState
    number: int
    """That of the rollout, or of an evaluation's batch."""
    training: bool
    stored: Sequence[Judged]
    """The rounds that a checkpoint holds, which are not sampled again."""

    prompts: list[Example] = field(init=False, default_factory=list)
    """Those of all rounds so far."""
    judged: list[Judged] = field(init=False, default_factory=list)
    seconds: RolloutSeconds = field(init=False, default_factory=RolloutSeconds)

    def encode(self, parts: Sequence[SamplerInputs]) -> Sequence[SamplerInputs]:
        """The sampler's parts, with a frozen tower's features if those are shared with the update."""
        started = time.perf_counter()
        encoded = self.features.encode(self.params, parts) if self.features else parts
        self._count(sampling=time.perf_counter() - started)
        return encoded

    def add(self, prompts: Sequence[Example], encoded: Sequence[SamplerInputs], shown: int | None) -> Rollout:
        """Samples and judges one more round. It keeps the first `shown` completions as text, or else all."""
        is_stored = len(self.judged) < len(self.stored)
        judged = self.stored[len(self.judged)] if is_stored else self._sample(prompts, encoded, shown)
        self.prompts += prompts
        self.judged.append(judged)
        return self.judge.rollout(*judged)

    @property
    def tokens(self) -> int:
        """Of all rounds, with a prompt once for each of its completions."""
        lengths = np.concatenate([each.completions.lengths for each in self.judged])
        return int(lengths.sum()) + lengths.shape[1] * sum(len(each.prompt) for each in self.prompts)

    def _sample(self, prompts: Sequence[Example], encoded: Sequence[SamplerInputs], shown: int | None) -> Judged:
        host, hosts = jax.process_index(), jax.process_count()
        own = range(len(prompts) * host // hosts, len(prompts) * (host + 1) // hosts)

        def on_group(index: int, group: Completions) -> None:
            if index in own:
                share.add(index, functools.partial(self.judge.inputs, prompts[index], group))

        def score_share() -> Verdict | None:
            return self.judge.score(prompts[own.start : own.stop], shown, share) if own else None

        with closing(Share(self.judge.rewards, self.state)) as share:
            started = time.perf_counter()
            completions = self.sampler.draw(
                self.params,
                prompts,
                self.number,
                training=self.training,
                first=len(self.prompts),
                parts=encoded,
                on_group=on_group,
            )
            sampled = time.perf_counter()
            if not np.isfinite(completions.logps).all():
                raise RunError(
                    f"After step {self.state.global_step}, the model's probabilities are non-finite. Check its "
                    "weights, lower optimizer.learning_rate, or set model.dtype=float32."
                )
            verdicts = from_every_host(lambda: stopping.anywhere(score_share))
        self._count(sampling=sampled - started, rewards=time.perf_counter() - sampled)
        return Judged(completions, [verdict for verdict in verdicts if verdict is not None])

    def _count(self, sampling: float, rewards: float = 0.0) -> None:
        self.seconds = RolloutSeconds(self.seconds.sampling + sampling, self.seconds.rewards + rewards)

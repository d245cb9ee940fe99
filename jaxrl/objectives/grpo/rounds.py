"""The rounds of one rollout. In each, the model samples a group for each prompt, and every host judges a share."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxrl.data.example import Example
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host
from jaxrl.errors import RunError
from jaxrl.inference.completions import NON_FINITE, Completions
from jaxrl.inference.engine.programs import PromptRows
from jaxrl.models.base import Params
from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.grpo.format import GroupFormat
from jaxrl.objectives.grpo.judge import Judge
from jaxrl.objectives.grpo.judged import Judged, Verdict
from jaxrl.objectives.grpo.rewards.share import Share
from jaxrl.objectives.grpo.turns.episodes import Episodes, observed
from jaxrl.objectives.rollout import Rollout, RolloutSeconds
from jaxrl.objectives.sampling.sampler import GroupSampler


@dataclass
class Rounds:
    """Every host makes the same calls, and gets the same results."""

    config: GRPOConfig
    row_format: GroupFormat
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
    warn: Callable[[str], None]

    prompts: list[list[Example]] = field(init=False, default_factory=list)
    """For each group of all rounds so far, each completion's own."""
    judged: list[Judged] = field(init=False, default_factory=list)
    seconds: RolloutSeconds = field(init=False, default_factory=RolloutSeconds)

    def encode(self, parts: Sequence[PromptRows]) -> Sequence[PromptRows]:
        """The sampler's parts, with a frozen tower's features if those are shared with the update."""
        started = time.perf_counter()
        encoded = self.features.encode(self.params, parts) if self.features else parts
        self._count(sampling=time.perf_counter() - started)
        return encoded

    def add(self, prompts: Sequence[Example], encoded: Sequence[PromptRows], shown: int | None) -> Rollout:
        """Samples and judges one more round. It keeps the first `shown` completions as text, or else all."""
        if len(self.judged) < len(self.stored):
            judged = self.stored[len(self.judged)]
            self.prompts += self._stored_prompts(prompts, judged)
        else:
            judged, members = self._sample(prompts, encoded, shown)
            self.prompts += members
        self.judged.append(judged)
        return self.judge.rollout(*judged)

    @property
    def tokens(self) -> int:
        """Of all rounds, with a prompt once for each of its completions. As in TRL, a tool's do not count."""
        sampled = sum(int(each.completions.sampled.sum()) for each in self.judged)
        return sampled + sum(len(each.prompt) for group in self.prompts for each in group)

    @property
    def _group_size(self) -> int:
        return (self.config.training_draw if self.training else self.config.evaluation_draw).generations

    def _stored_prompts(self, prompts: Sequence[Example], judged: Judged) -> list[list[Example]]:
        observations = [group for verdict in judged.verdicts for group in verdict.get("observations", ())]
        if not (observations and (toolbox := self.row_format.toolbox)):
            return [[prompt] * self._group_size for prompt in prompts]
        return [observed(toolbox, self.row_format.encoder, *each) for each in zip(prompts, observations, strict=True)]

    def _sample(
        self, prompts: Sequence[Example], encoded: Sequence[PromptRows], shown: int | None
    ) -> tuple[Judged, list[list[Example]]]:
        """A round, and the prompt of each of its completions."""
        host, hosts = jax.process_index(), jax.process_count()
        own = range(len(prompts) * host // hosts, len(prompts) * (host + 1) // hosts)
        started, has_environment = time.perf_counter(), self.row_format.has_environment
        members, episodes = [[prompt] * self._group_size for prompt in prompts], None
        if toolbox := self.row_format.toolbox:
            encoder = self.row_format.encoder
            episodes = Episodes(self.config, toolbox, encoder, prompts, self._group_size, own, self.warn)
            members = episodes.prompts

        def on_group(index: int, group: Completions) -> None:
            if index in own:
                played = episodes.group(index) if episodes else ()
                share.add(index, functools.partial(self.judge.inputs, members[index], group, played))

        def score_share() -> Verdict | None:
            if not own:
                return None
            played = [episode for index in own for episode in episodes.group(index)] if episodes else ()
            verdict = self.judge.score([prompt for index in own for prompt in members[index]], shown, share, played)
            if episodes and has_environment:
                verdict["observations"] = episodes.observations[own.start : own.stop]
            return verdict

        with closing(Share(self.judge.rewards, self.state)) as share:
            completions = self.sampler.draw(
                self.params,
                members if has_environment else prompts,
                self.number,
                training=self.training,
                first=len(self.prompts),
                parts=encoded,
                turns=episodes,
                on_group=on_group,
            )
            sampled = time.perf_counter()
            if not np.isfinite(completions.logps).all():
                raise RunError(f"After step {self.state.global_step}: {NON_FINITE}")
            verdicts = [each for each in from_every_host(lambda: stopping.anywhere(score_share)) if each is not None]
        self.judge.add_model_rewards(members, verdicts, self.warn)
        if episodes:
            episodes.close()
        self._count(sampling=sampled - started, rewards=time.perf_counter() - sampled)
        return Judged(completions, verdicts), members

    def _count(self, sampling: float, rewards: float = 0.0) -> None:
        self.seconds = RolloutSeconds(self.seconds.sampling + sampling, self.seconds.rewards + rewards)

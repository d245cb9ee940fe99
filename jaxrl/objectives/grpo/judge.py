"""From sampled completions to their rewards and advantages."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from PIL.Image import Image

from jaxrl.data.example import Example
from jaxrl.data.images.placeholders import with_images_restored
from jaxrl.inference.completions import Completions
from jaxrl.inference.replies import ReplyReader, reply_reader
from jaxrl.inference.reward_model import Scorer
from jaxrl.losses.advantages import group_advantages
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.format import GroupFormat
from jaxrl.objectives.grpo.judged import Verdict, rewards_in
from jaxrl.objectives.grpo.rewards.built_in import as_text
from jaxrl.objectives.grpo.rewards.models import for_other_hosts, score_groups
from jaxrl.objectives.grpo.rewards.scoring import RewardColumns, Rewards
from jaxrl.objectives.grpo.rewards.share import Share
from jaxrl.objectives.grpo.turns.config import ENVIRONMENTS
from jaxrl.objectives.grpo.turns.episode import Episode
from jaxrl.objectives.rollout import Rollout, ToolCounts
from jaxrl.objectives.sampling.format import by_prompt

_group_advantages = jax.jit(group_advantages, static_argnames=("scale_rewards", "leave_one_out"))

PerCompletion = Float[np.ndarray, "prompts group"]


class Judge:
    def __init__(
        self,
        config: GRPOConfig,
        row_format: GroupFormat,
        rewards: Rewards,
        columns: Sequence[str],
        scorers: Sequence[Scorer],
    ) -> None:
        """A reward function gets all of `columns`, whichever of them a batch's records have."""
        self._scorers = {name: x for name, model in rewards.models.items() for x in scorers if x.reward is model}
        self._config, self._setup, self.rewards, self._columns = config, row_format.setup, rewards, columns
        self.has_tools = bool(row_format.toolbox and row_format.toolbox.has_tools)
        environments = [ENVIRONMENTS] if row_format.has_environment else []
        rewards.check_columns([name for name in (*columns, *environments) if name != "prompt"])

    def inputs(
        self, prompts: Sequence[Example], group: Completions, episodes: Sequence[Episode] = ()
    ) -> tuple[RewardColumns, list[str]]:
        """What the rewards get of one group, and for each completion where its prompt came from.

        Each completion has one of `prompts`, and with tools or an environment one of `episodes`.
        """
        assert prompts[0].record
        pretrained = self._setup.pretrained
        ids = [row[:length].tolist() for row, length in zip(group.tokens, group.lengths, strict=True)]
        first = self._fields(prompts[0])
        fields = [first if prompt is prompts[0] else self._fields(prompt) for prompt in prompts]
        columns: RewardColumns = {str(name): [own.get(name) for own in fields] for name in self._columns}
        asked = columns.pop("prompt")
        is_chat = isinstance(asked[0], list | tuple)
        answers: list[Any] = []
        for member, (prompt, own) in enumerate(zip(prompts, ids, strict=True)):
            if episodes and (messages := episodes[member].messages(own)):
                answers.append(messages)
            elif is_chat:
                answers.append([self._chat_reader.message(own, prompt.prompt.tolist())])
            else:
                answers.append(ReplyReader(pretrained.tokenizer, pretrained.stop_ids).text(own, ()))
        if environments := [episode.environment.instance for episode in episodes if episode.environment]:
            columns[ENVIRONMENTS] = environments
        columns |= {"prompts": asked, "completions": answers, "completion_ids": ids}
        return columns, [prompts[0].record.place] * len(ids)

    def score(
        self, prompts: Sequence[Example], shown: int | None, share: Share, episodes: Sequence[Episode] = ()
    ) -> Verdict:
        """Waits for the rewards of a `share`. It keeps the first `shown` texts, or else all.

        `prompts` and any `episodes` are those of each completion of the share.
        """
        columns, rewards, notes = share.finish()
        answers = columns["completions"]
        records = [each.record for each in prompts if each.record]
        samples = [
            {name: values[n] for name, values in notes.extra.items() if n < len(values) and values[n] is not None}
            | {"source": record.place, "prompt": record.content("prompt"), "completion": as_text(answers[n])}
            for n, record in enumerate(records[:shown])
        ]
        verdict = Verdict(rewards=rewards, logged=notes.metrics, samples=samples)
        if self._scorers:
            verdict["answers"] = list(map(for_other_hosts, answers))
        if self.has_tools:
            verdict["tool_counts"] = [episode.counts for episode in episodes]
        for sample, answer in zip(samples, answers, strict=False):
            has_more_than_text = isinstance(answer, list) and answer[0].keys() > {"role", "content"}
            if self.has_tools or has_more_than_text:
                # A call's arguments may hold NaN, which is not JSON.
                sample["turns"] = json.loads(json.dumps(answer, default=_size_of), parse_constant=str)
        return verdict

    def add_model_rewards(
        self, prompts: Sequence[Sequence[Example]], verdicts: Sequence[Verdict], warn: Callable[[str], None]
    ) -> None:
        """Puts the reward models' scores among the functions' in all hosts' verdicts. Every host calls this.

        `prompts` has each completion's own, for each group of the whole batch.
        """
        if not self._scorers:
            return
        shares = [verdict.pop("answers") for verdict in verdicts]
        answers, size = [answer for share in shares for answer in share], len(prompts[0])
        groups, order = [], []
        for index, own in enumerate(prompts):
            for prompt, members in by_prompt(own, range(size)):
                assert prompt.record
                numbers = [index * size + member for member in members]
                groups.append((replace(prompt.record, fields=self._fields(prompt)), [answers[n] for n in numbers]))
                order += numbers
        rewards = dict(zip(self.rewards.functions, rewards_in(verdicts), strict=True)) if self.rewards.functions else {}
        for name, scorer in self._scorers.items():
            rewards[name] = np.concatenate(score_groups(scorer, groups, warn))[np.argsort(order)]
        table = np.stack([rewards[name] for name in self.rewards.names])
        for verdict, part in zip(verdicts, np.split(table, np.cumsum(list(map(len, shares)))[:-1], 1), strict=True):
            verdict["rewards"] = part.tolist()

    def rollout(self, completions: Completions, verdicts: Sequence[Verdict]) -> Rollout:
        """Joins the verdicts on a whole batch, and computes its advantages."""
        shape = completions.lengths.shape
        rewards = rewards_in(verdicts).reshape(-1, *shape)
        unscored = np.isnan(rewards).all(0)

        def weighted(values: Float[np.ndarray, "functions prompts group"]) -> PerCompletion:
            return np.where(unscored, np.nan, np.tensordot(self.rewards.weights, np.nan_to_num(values), 1))

        total = weighted(rewards)
        if shape[1] == 1:
            advantages = np.zeros(shape, np.float32)
        elif self._config.multi_objective_aggregation == "sum_then_normalize":
            advantages = self._advantages(total, self._config.scale_rewards)
        else:
            normalised = np.stack([self._advantages(values, "group") for values in rewards])
            advantages = self._advantages(weighted(normalised), "batch")
        return Rollout(
            rewards=dict(zip(self.rewards.names, rewards, strict=True)),
            total=total,
            advantages=advantages,
            lengths=completions.sampled.sum(-1),
            finished=np.asarray(completions.finished),
            logged=[(name, value) for verdict in verdicts for name, value in verdict["logged"]],
            pass_threshold=self._config.pass_threshold,
            tool_counts=[ToolCounts(*each) for verdict in verdicts for each in verdict.get("tool_counts", ())],
        )

    def samples(self, rollout: Rollout, verdicts: Sequence[Verdict], shown: int | None) -> list[dict[str, Any]]:
        """The first `shown` lines of `completions.jsonl`, or else all. A completion with no group has no advantage."""
        numbers: dict[str, np.ndarray] = {f"rewards/{name}": values for name, values in rollout.rewards.items()}
        numbers |= {"reward": rollout.total, "advantage": rollout.advantages, "finished": rollout.finished}
        if rollout.total.shape[1] == 1:
            del numbers["advantage"]
        texts = [sample for verdict in verdicts for sample in verdict["samples"]]
        return [
            sample | {key: values.flat[n].item() for key, values in numbers.items()}
            for n, sample in enumerate(texts[:shown])
        ]

    @cached_property
    def _chat_reader(self) -> ReplyReader:
        return reply_reader(self._setup.pretrained.tokenizer, self._setup.pretrained.stop_ids)

    def _fields(self, prompt: Example) -> Mapping[str, Any]:
        assert prompt.record
        images = self._setup.images
        return with_images_restored(prompt.record, prompt.images, images) if images else prompt.record.fields

    def _advantages(self, rewards: PerCompletion, scale: str) -> PerCompletion:
        # Unscored groups fill a short batch, to keep the one compiled shape.
        most = self._setup.batch_size * self._config.steps_per_generation
        padded = np.pad(rewards, ((0, most - len(rewards)), (0, 0)), constant_values=np.nan)
        advantages = _group_advantages(padded, scale_rewards=scale, leave_one_out=self._config.leave_one_out)
        return np.asarray(advantages)[: len(rewards)]


def _size_of(image: Image) -> str:
    """What the log has in place of a tool's image."""
    return f"{image.width} x {image.height}"

"""The host side of GRPO: prompts, their judged completions, and the rows that train on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Float

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape, RowMembers, pack
from jaxrl.data.example import Example
from jaxrl.data.images.placeholders import with_images_restored
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.inference.sampler import Completions, Sampling
from jaxrl.losses.advantages import group_advantages
from jaxrl.losses.grpo import VARIANTS
from jaxrl.models.base import Params
from jaxrl.objectives.base import Batch, Context, Losses, Microbatch, blank_example
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.objectives.grpo.rollout import Rollout, summarise
from jaxrl.objectives.grpo.update import TERM, SampledRows, policy_loss
from jaxrl.objectives.on_policy import OnPolicy, TrainerState

_advantages = jax.jit(group_advantages, static_argnames=("scale_rewards", "leave_one_out"))
_OURS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Group(Example):
    """A prompt with as many of its completions as fit one row."""

    values: Float[np.ndarray, "answer_tokens 2"] = field(kw_only=True)
    """Each token's advantage, and its log-probability under the sampler."""
    number: int = field(default=0, kw_only=True)
    """The prompt's place in its batch."""


class GRPO(OnPolicy[GRPOConfig]):
    config_class = GRPOConfig
    default_learning_rate = 1e-6
    record_kind = "prompt"

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.config, self.reward_funcs)

    @property
    def encoding_key(self) -> Any:
        # `reward_funcs` take the place of the built-in rewards, and so of their checks of each record.
        return [super().encoding_key, bool(self.reward_funcs)]

    @property
    def reference(self) -> Literal["held"] | None:
        return "held" if self.config.beta else None

    @property
    def updates_per_batch(self) -> int:
        return self.config.num_iterations

    @property
    def sampling(self) -> Sampling:
        config = self.config
        return Sampling(config.max_completion_length, config.temperature, config.top_k, config.top_p, config.min_p)

    @property
    def group_size(self) -> int:
        return self.config.num_generations

    @property
    def prompts_at_once(self) -> int | None:
        return self.config.sampling_microbatch_size

    @property
    def rows_hold_pixels(self) -> bool:
        """What a frozen tower saw for the sampler serves the update too."""
        return not self.model.tower_is_frozen

    @property
    def widest_row(self) -> int:
        # Under tight limits, twice the longest sequence would make most groups spill.
        return self.fixed_row_length or max(2 * self.data.max_length, 1280)

    def slots(self, example: Example) -> int:
        """Room for the whole group if a row can be that wide, and for one completion at least."""
        prompt, completion = len(example.prompt), self.config.max_completion_length
        return max(prompt + completion, min(prompt + self.group_size * completion, self.widest_row))

    def encode(self, record: Record, encoder: Encoder) -> Draft:
        if clash := next((name for name in _OURS if name in record.fields), None):
            raise record.error(clash, "reward functions get an argument of that name from the trainer. Rename it.")
        prompt = record.content("prompt")
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            raise record.error("prompt", "it ends with the assistant's turn, which is to be sampled. Remove that turn.")
        self.rewards.check(record)
        record.used.update(record.fields)
        return encoder.prompt(record, prompt).then(lambda example: replace(example, record=record))

    def checked(self, example: Example, record: Record) -> Example:
        if (length := len(example.prompt) + self.config.max_completion_length) > self.model.spec.max_positions:
            raise UserError(
                f"{record.place} and a completion take {length} tokens, but the model has "
                f"{self.model.spec.max_positions} positions. Lower objective.max_completion_length or data.max_length."
            )
        return super().checked(example, record)

    def arrange(self, dataset: Dataset) -> Dataset:
        self.rewards.columns |= dict.fromkeys(dataset.columns)
        return dataset

    def judge(self, prompts: Sequence[Example], completions: Completions, state: TrainerState) -> dict[str, Any]:
        tokenizer = self.pretrained.tokenizer
        records = [example.record for example in prompts if example.record for _ in range(self.group_size)]
        lengths, finished = completions.lengths.ravel(), completions.finished.ravel()
        ids = [row[:n].tolist() for row, n in zip(completions.tokens.reshape(len(records), -1), lengths, strict=True)]
        # A stop token need not be a special one.
        without_stop = [x[: len(x) - end] for x, end in zip(ids, finished, strict=True)]
        texts = [tokenizer.decode(x, skip_special_tokens=True) for x in without_stop]

        fields = [fields for fields in map(self._fields, prompts) for _ in range(self.group_size)]
        columns = {str(name): [x.get(name) for x in fields] for name in self.rewards.columns}
        asked = columns.pop("prompt")
        answers = [
            [{"role": "assistant", "content": x}] if isinstance(q, list | tuple) else x
            for q, x in zip(asked, texts, strict=True)
        ]
        rewards, notes = self.rewards(
            columns | {"prompts": asked, "completions": answers, "completion_ids": ids},
            [record.place for record in records],
            state,
        )
        samples = [
            {name: values[n] for name, values in notes.extra.items() if n < len(values)}
            | {"source": record.place, "prompt": record.content("prompt"), "completion": texts[n]}
            for n, record in enumerate(records[: self.config.num_completions_to_log])
        ]
        return {"rewards": rewards, "logged": notes.metrics, "samples": samples}

    def batches(
        self, prompts: Sequence[Example], completions: Completions, verdicts: Sequence[Any], grid: MicrobatchShape
    ) -> list[Batch]:
        config, rollout = self.config, self._rollout(completions, verdicts)
        lengths = rollout.lengths * rollout.finished if config.mask_truncated_completions else rollout.lengths
        # Whatever is skipped below still counts in the denominator.
        weight = VARIANTS[config.loss_type].weight(lengths.size, lengths.sum(), config.max_completion_length)
        groups = []
        for number, (example, advantages) in enumerate(zip(prompts, rollout.advantages, strict=True)):
            if config.beta or advantages.any():
                drawn = Completions(*(x[number] for x in completions))
                parts = _groups(example, drawn, lengths[number], advantages, grid)
                groups += [replace(group, number=number) for group in parts]
        fresh = self.collate(groups, grid)._replace(weights={TERM: float(weight)}, rollout=rollout)
        stale = [Microbatch(rows, {"is_fresh": np.array(False)}) for rows, _ in fresh.microbatches]
        tokens = int(rollout.lengths.sum()) + self.group_size * sum(len(example.prompt) for example in prompts)
        again = fresh._replace(microbatches=stale, work=fresh.work._replace(tokens=0))
        return [fresh._replace(work=fresh.work._replace(tokens=tokens))] + [again] * (config.num_iterations - 1)

    def summarise(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        return summarise(rollouts, self.config.pass_threshold)

    def largest_example(self, row_length: int) -> Example:
        completion = self.config.max_completion_length
        prompt = min(self.data.max_prompt_length or 1, max(row_length - completion, 1))
        if not (count := min(self.group_size, (row_length - prompt) // completion)):
            raise UserError("data.row_length cannot hold a completion. Raise it, or leave it out.")
        blank = blank_example(prompt, *[completion] * count)
        return Group(blank.prompt, blank.answers, blank.trained, values=np.zeros((len(blank.trained), 2)))

    def collate(self, examples: Sequence[Example], grid: MicrobatchShape) -> Batch:
        return self.packed_batch(examples, grid, {"is_fresh": np.array(True)}, {TERM: 0.0})

    def fill(self, examples: Sequence[Any], rows: list[RowMembers], grid: MicrobatchShape) -> SampledRows:
        packed, values = super().fill(examples, rows, grid), np.zeros((len(rows), grid.length, 2), np.float32)
        values[packed.trained] = np.concatenate([np.zeros((0, 2)), *(examples[n].values for row in rows for n in row)])
        if packed.image_inputs and not self.rows_hold_pixels:
            places = np.zeros((len(rows), grid.tiles, 2), np.int32)
            for own, row in zip(places, rows, strict=True):
                found = [(examples[n].number, tile) for n in row for tile in range(examples[n].tiles)]
                own[: len(found)] = np.reshape(found, (-1, 2))
            packed = packed._replace(image_inputs=packed.image_inputs._replace(places=places))
        return SampledRows(packed, *np.moveaxis(values, -1, 0))

    def packed(self, rows: SampledRows) -> Packed:
        return rows.packed

    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Losses:
        rows, is_fresh = microbatch.rows, microbatch.shared["is_fresh"]
        completions = self.batch_size * self.group_size
        return policy_loss(self.config, self.model, params, context.reference, rows, is_fresh, completions)

    def _fields(self, prompt: Example) -> Mapping[str, Any]:
        assert prompt.record
        return with_images_restored(prompt.record, prompt.images, self.images) if self.images else prompt.record.fields

    def _rollout(self, completions: Completions, verdicts: Sequence[Any]) -> Rollout:
        names, weights, shape = self.rewards.functions, self.rewards.weights, completions.lengths.shape
        rewards = np.concatenate([np.array(x["rewards"], float) for x in verdicts], axis=1).reshape(-1, *shape)
        unscored = np.isnan(rewards).all(0)

        def weighted(values: np.ndarray) -> np.ndarray:
            return np.where(unscored, np.nan, np.tensordot(weights, np.nan_to_num(values), 1))

        def advantages_of(values: np.ndarray, scale: str) -> np.ndarray:
            # Unscored groups fill a short batch, to keep the one compiled shape.
            padded = np.pad(values, ((0, self.batch_size - shape[0]), (0, 0)), constant_values=np.nan)
            advantages = _advantages(padded, scale_rewards=scale, leave_one_out=self.config.leave_one_out)
            return np.asarray(advantages)[: shape[0]]

        total = weighted(rewards)
        if self.config.multi_objective_aggregation == "sum_then_normalize":
            advantages = advantages_of(total, self.config.scale_rewards)
        else:
            advantages = advantages_of(weighted(np.stack([advantages_of(x, "group") for x in rewards])), "batch")

        numbers = {f"rewards/{name}": values for name, values in zip(names, rewards, strict=True)}
        numbers |= {"reward": total, "advantage": advantages, "finished": completions.finished}
        written = [sample for verdict in verdicts for sample in verdict["samples"]]
        samples = [
            sample | {key: values.flat[n].item() for key, values in numbers.items()}
            for n, sample in enumerate(written[: self.config.num_completions_to_log])
        ]
        return Rollout(
            rewards=dict(zip(names, rewards, strict=True)),
            total=total,
            advantages=advantages,
            lengths=np.asarray(completions.lengths),
            finished=np.asarray(completions.finished),
            logged=[(name, value) for verdict in verdicts for name, value in verdict["logged"]],
            samples=samples,
        )


def _groups(
    prompt: Example, drawn: Completions, lengths: np.ndarray, advantages: np.ndarray, grid: MicrobatchShape
) -> Iterator[Group]:
    """A prompt's completions, spilt over as few rows as they need. One of length 0 is masked."""
    members = np.flatnonzero(lengths)
    for row in pack(lengths[members].tolist(), grid.length - len(prompt.prompt)):
        answers = tuple(np.asarray(drawn.tokens[n, : lengths[n]]) for n in members[row])
        values = [(advantages[n], logp) for n in members[row] for logp in drawn.logps[n, : lengths[n]]]
        yield Group(prompt.prompt, answers, np.ones(len(values), bool), images=prompt.images, values=np.array(values))

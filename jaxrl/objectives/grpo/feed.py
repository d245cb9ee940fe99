"""GRPO's batches: the model samples, each host judges a share, and all build the same rows."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.collate.rows import ImageInputs, Packed
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host, leader_logger
from jaxrl.devices.placement import abstract_like, on_devices, row_sharding
from jaxrl.errors import RunError
from jaxrl.inference.sampler import Completions
from jaxrl.models.base import Params
from jaxrl.objectives.batches import Batch, Microbatch
from jaxrl.objectives.feed import Feed, Pending, TrainerState, Updates
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.grpo.format import IS_FRESH, GroupFormat
from jaxrl.objectives.grpo.judge import Judge, Verdict
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.objectives.grpo.sampling import GroupSampler
from jaxrl.objectives.grpo.update import TERM

logger = leader_logger(__name__)


class _Judged(NamedTuple):
    completions: Completions
    verdicts: list[Verdict]

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, verdicts=json.dumps(self.verdicts).encode(), **self.completions._asdict())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, contents: bytes) -> Self:
        arrays = dict(np.load(io.BytesIO(contents)))
        verdicts = json.loads(arrays.pop("verdicts").item())
        return cls(Completions(**arrays), verdicts)


class RolloutFeed(Feed):
    samples = True

    def __init__(
        self,
        config: GRPOConfig,
        row_format: GroupFormat,
        rewards: Rewards | None,
        mesh: Mesh,
        shape: MicrobatchShape,
        datasets: Sequence[Dataset],
    ) -> None:
        """A plan, which judges nothing, gives no `rewards` and no `datasets`."""
        self._config, self._format = config, row_format
        self._shape, self._by_rows = shape, row_sharding(mesh)
        if rewards:
            columns = list(dict.fromkeys(name for dataset in datasets for name in dataset.columns))
            self._judge = Judge(config, row_format.setup, rewards, columns)
        self._warned: Counter[str] = Counter()
        self.sampler = GroupSampler(config, row_format, mesh, datasets)
        self.kv_cache = self.sampler.kv_cache
        self._features = None
        if self.sampler.tiles and not row_format.rows_hold_pixels:
            self._features = SharedFeatures(row_format.setup, mesh, shape, self.sampler.rows, self.sampler.tiles)
            self.held_bytes = self._features.held_bytes

    def prepare(
        self, examples: Sequence[Example], number: int, *, training: bool, rollout: bytes | None = None
    ) -> Pending:
        parts = self.sampler.parts(examples, number, training=training)

        def roll_out(params: Params, state: TrainerState) -> Updates:
            drawn, encoded = [], []
            for part in parts:
                inputs = on_devices(part, self._by_rows)
                if self._features:
                    encoded.append(stopping.launch(self._features.encode_images, params, inputs.image_inputs))
                    inputs = inputs._replace(image_inputs=encoded[-1])
                if rollout is None:
                    drawn.append(stopping.fetch(stopping.launch(self.sampler.program, params, inputs)))
            judged = _Judged.from_bytes(rollout) if rollout else self._judge_on_all_hosts(examples, drawn, state)
            batch = self._batch(examples, judged, encoded)
            if training and batch.rollout:
                for warning in batch.rollout.warnings:
                    self._warn(warning, state.global_step + 1)
            return Updates([batch, *[_stale(batch)] * (self._config.num_iterations - 1)], judged.to_bytes)

        return roll_out

    def abstract_rows(self, rows: Packed) -> Packed:
        return self._features.abstract_rows(rows) if self._features else rows

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered]]:
        inputs = abstract_like(self.sampler.blank_part(), self._by_rows)
        if self._features:
            yield from self._features.lowered(params, inputs.image_inputs)
            image_inputs = inputs.image_inputs._replace(pixels=None, features=self._features.abstract_part)
            inputs = inputs._replace(image_inputs=image_inputs)
        yield "sample", self.sampler.program.lower(params, inputs)

    def _judge_on_all_hosts(self, prompts: Sequence[Example], drawn: list[Completions], state: TrainerState) -> _Judged:
        completions = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(prompts)], *drawn)
        if not np.isfinite(completions.logps).all():
            raise RunError(
                f"After step {state.global_step}, the model's probabilities are non-finite. Check its weights, "
                "lower optimizer.learning_rate, or set model.dtype=float32."
            )
        host, hosts = jax.process_index(), jax.process_count()
        share = slice(len(prompts) * host // hosts, len(prompts) * (host + 1) // hosts)

        def score_share() -> Verdict | None:
            own = Completions(*(array[share] for array in completions))
            return self._judge.score(prompts[share], own, state) if prompts[share] else None

        verdicts = from_every_host(lambda: stopping.anywhere(score_share))
        return _Judged(completions, [verdict for verdict in verdicts if verdict is not None])

    def _batch(self, prompts: Sequence[Example], judged: _Judged, encoded: Sequence[ImageInputs]) -> Batch[Packed]:
        """The first update on a rollout. `encoded` has a frozen tower's features for each of the sampler's parts."""
        config, rollout = self._config, self._judge.rollout(*judged)
        lengths = rollout.lengths * rollout.finished if config.mask_truncated_completions else rollout.lengths
        groups, owners = [], []
        for number, (prompt, advantages) in enumerate(zip(prompts, rollout.advantages, strict=True)):
            # A built-in loss without a KL has no gradient in a group whose rewards are all equal.
            if advantages.any() or config.beta or config.custom_loss:
                drawn = Completions(*(array[number] for array in judged.completions))
                own = list(self._format.groups(prompt, drawn, lengths[number], advantages, self._shape.length))
                groups += own
                owners += [number] * len(own)
        microbatches, stats = self._format.collate(groups, self._shape)
        if self._features:
            stopping.check()
            microbatches = self._features.added_to(microbatches, encoded, groups, owners)

        # What was skipped still counts in the denominator.
        weight = config.variant.weight(lengths.size, lengths.sum(), config.max_completion_length)
        tokens = int(rollout.lengths.sum()) + config.num_generations * sum(len(each.prompt) for each in prompts)
        samples = self._judge.samples(rollout, judged.verdicts)
        return Batch(microbatches, {TERM: float(weight)}, stats._replace(tokens=tokens), rollout, samples)

    def _warn(self, warning: str, step: int) -> None:
        """Logs a warning the 1st, 10th, 100th time and so on, so that a long run is not buried."""
        self._warned[warning] += 1
        if str(count := self._warned[warning]).rstrip("0") == "1":
            logger.warning(f"Step {step}: {warning}" + (f" This has happened {count} times." if count > 1 else ""))


def _stale(batch: Batch[Packed]) -> Batch[Packed]:
    """The same rows for a later update, by when the weights have moved. Its tokens are not counted again."""
    microbatches = [Microbatch(rows, {IS_FRESH: np.array(False)}) for rows, _ in batch.microbatches]
    return batch._replace(microbatches=microbatches, stats=batch.stats._replace(tokens=0))

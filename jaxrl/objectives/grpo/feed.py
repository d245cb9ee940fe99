"""GRPO's batches: the model samples, each host judges a share, and all build the same rows."""

import io
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host, leader_logger
from jaxrl.devices.placement import abstract_like, row_sharding
from jaxrl.errors import RunError
from jaxrl.inference.completions import Completions
from jaxrl.models.base import Params
from jaxrl.objectives.batches import Batch, BatchStats, Microbatch
from jaxrl.objectives.feed import Feed, MetricNames, Pending, TrainerState, Updates
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.grpo.format import IS_FRESH, GroupFormat
from jaxrl.objectives.grpo.judge import Judge, Verdict
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.objectives.grpo.sampling import GroupSampler, SamplerInputs
from jaxrl.objectives.grpo.update import TERM
from jaxrl.objectives.rollout import RolloutSeconds, rollout_metric_names

logger = leader_logger(__name__)

# The loss and those of its metrics that mean something only if a completion is judged against others.
_NEED_A_GROUP = frozenset(
    {"loss", "cispo_clip_ratio", "vespo/phi_seq_mean"}
    | {f"clip_ratio/{name}" for name in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")}
)
# All of them are means over the policy's own samples, which those of another temperature are not.
_NEED_THE_POLICY = (
    _NEED_A_GROUP | {"entropy", "kl"} | {f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max")}
)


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
        # A rollout that was stored without it has only sampled tokens.
        arrays.setdefault("sampled", np.arange(arrays["tokens"].shape[-1]) < arrays["lengths"][..., None])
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
        self._config, self._format, self._rewards = config, row_format, rewards
        self._shape, self._by_rows = shape, row_sharding(mesh)
        if rewards:
            columns = list(dict.fromkeys(name for dataset in datasets for name in dataset.columns))
            self._judge = Judge(config, row_format.setup, rewards, columns)
        self._warned: Counter[str] = Counter()
        self.sampler = self._eval_sampler = GroupSampler(config, config.training_draw, row_format, mesh, datasets)
        if config.evaluation_draw != config.training_draw:
            self._eval_sampler = GroupSampler(config, config.evaluation_draw, row_format, mesh, datasets)
        self.kv_cache = max(self.sampler.kv_cache, self._eval_sampler.kv_cache, key=lambda cache: cache.bytes)
        self.evaluates_loss = config.evaluation_draw.temperature == config.temperature
        self._features = None
        if self.sampler.tiles and not row_format.rows_hold_pixels:
            self._features = SharedFeatures(row_format.setup, mesh, shape, self.sampler.rows, self.sampler.tiles)
            self.held_bytes = self._features.held_bytes

    def prepare(
        self, examples: Sequence[Example], number: int, *, training: bool, rollout: bytes | None = None
    ) -> Pending:
        sampler = self.sampler if training else self._eval_sampler
        parts = sampler.parts(examples)

        def roll_out(params: Params, state: TrainerState) -> Updates:
            # The last update may still be running, and its time is not the sampler's.
            jax.block_until_ready(params)
            started = time.perf_counter()
            encoded = self._features.encode(params, parts) if self._features else parts
            drawn = None if rollout else sampler.draw(params, examples, number, training=training, parts=encoded)
            sampled = time.perf_counter()
            if drawn:
                judged = self._judge_on_all_hosts(examples, drawn, self._shown(training=training), state)
            else:
                judged = _Judged.from_bytes(rollout or b"")
            seconds = RolloutSeconds(sampled - started, time.perf_counter() - sampled)
            batch = self._batch(examples, judged, encoded, training=training)._replace(seconds=seconds)
            if training and batch.rollout:
                for warning in batch.rollout.warnings:
                    self._warn(warning, state.global_step + 1)
            return Updates([batch, *[_stale(batch)] * (self._config.num_iterations - 1)], judged.to_bytes)

        return roll_out

    def metric_names(self) -> MetricNames:
        assert self._rewards
        count = self._config.evaluation_draw.generations
        omitted: frozenset[str] = frozenset()
        if not self.evaluates_loss:
            omitted = _NEED_THE_POLICY
        elif count == 1:
            omitted = _NEED_A_GROUP
        names = rollout_metric_names(self._rewards.functions, count) | self._rewards.built_in_metrics
        return MetricNames(names, self._rewards.may_log_metrics, omitted)

    def abstract_rows(self, rows: Packed) -> Packed:
        return self._features.abstract_rows(rows) if self._features else rows

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered]]:
        inputs = abstract_like(self.sampler.blank_part(), self._by_rows)
        if self._features:
            yield from self._features.lowered(params, inputs.image_inputs)
            image_inputs = inputs.image_inputs._replace(pixels=None, features=self._features.abstract_part)
            inputs = inputs._replace(image_inputs=image_inputs)
        yield from self.sampler.lowered("sample", params, inputs)
        if self._eval_sampler is not self.sampler:
            yield from self._eval_sampler.lowered("sample_eval", params, inputs)

    def _judge_on_all_hosts(
        self, prompts: Sequence[Example], completions: Completions, shown: int | None, state: TrainerState
    ) -> _Judged:
        if not np.isfinite(completions.logps).all():
            raise RunError(
                f"After step {state.global_step}, the model's probabilities are non-finite. Check its weights, "
                "lower optimizer.learning_rate, or set model.dtype=float32."
            )
        host, hosts = jax.process_index(), jax.process_count()
        share = slice(len(prompts) * host // hosts, len(prompts) * (host + 1) // hosts)

        def score_share() -> Verdict | None:
            own = Completions(*(array[share] for array in completions))
            return self._judge.score(prompts[share], own, shown, state) if prompts[share] else None

        verdicts = from_every_host(lambda: stopping.anywhere(score_share))
        return _Judged(completions, [verdict for verdict in verdicts if verdict is not None])

    def _batch(
        self, prompts: Sequence[Example], judged: _Judged, encoded: Sequence[SamplerInputs], *, training: bool
    ) -> Batch[Packed]:
        """The first update on a rollout. `encoded` has a frozen tower's features for each of the sampler's parts."""
        config, rollout = self._config, self._judge.rollout(*judged)
        count = rollout.lengths.shape[1]
        lengths = rollout.lengths * rollout.finished if config.mask_truncated_completions else rollout.lengths
        # A built-in loss without a KL has no gradient in a group whose rewards are all equal. Single completions never
        # have one, and are scored for their metrics.
        is_scored = rollout.advantages.any(1) | bool(config.beta or config.custom_loss or count == 1)

        def collate(members: slice) -> tuple[list[Microbatch[Packed]], BatchStats]:
            groups, owners = [], []
            for number in np.flatnonzero(is_scored).tolist():
                drawn = Completions(*(array[number, members] for array in judged.completions))
                numbers = lengths[number, members], rollout.advantages[number, members]
                own = list(self._format.groups(prompts[number], drawn, *numbers, self._shape.length))
                groups += own
                owners += [number] * len(own)
            microbatches, stats = self._format.collate(groups, self._shape)
            if self._features:
                stopping.check()
                microbatches = self._features.added_to(microbatches, encoded, groups, owners)
            return microbatches, stats

        # The loss has room for a training batch's completions in a row, so a larger group goes in slices of that size.
        starts = range(0, count, config.num_generations) if training or self.evaluates_loss else ()
        slices = [collate(slice(start, start + config.num_generations)) for start in starts]
        microbatches = [microbatch for own, _ in slices for microbatch in own]
        stats = BatchStats(*map(sum, zip(*(own for _, own in slices), strict=True)))

        # What was skipped still counts in the denominator.
        weight = config.variant.weight(lengths.size, lengths.sum(), config.max_completion_length)
        tokens = int(rollout.lengths.sum()) + count * sum(len(each.prompt) for each in prompts)
        samples = self._judge.samples(rollout, judged.verdicts, self._shown(training=training))
        return Batch(microbatches, {TERM: float(weight)}, stats._replace(tokens=tokens), rollout, samples)

    def _shown(self, *, training: bool) -> int | None:
        """How many of a batch's completions are kept as text. An evaluation keeps all."""
        return self._config.num_completions_to_log if training else None

    def _warn(self, warning: str, step: int) -> None:
        """Logs a warning the 1st, 10th, 100th time and so on, so that a long run is not buried."""
        self._warned[warning] += 1
        if str(count := self._warned[warning]).rstrip("0") == "1":
            logger.warning(f"Step {step}: {warning}" + (f" This has happened {count} times." if count > 1 else ""))


def _stale(batch: Batch[Packed]) -> Batch[Packed]:
    """The same rows for a later update, by when the weights have moved. Its tokens and time count once."""
    microbatches = [Microbatch(rows, {IS_FRESH: np.array(False)}) for rows, _ in batch.microbatches]
    return batch._replace(microbatches=microbatches, stats=batch.stats._replace(tokens=0), seconds=RolloutSeconds())

"""GRPO's feed: one rollout, in one or more rounds, gives the batches of one or more steps."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.placement import abstract_like, row_sharding
from jaxrl.devices.sharding import bytes_on_a_device
from jaxrl.inference.reward_model import Scorer
from jaxrl.models.base import Params
from jaxrl.objectives.batches import Batch
from jaxrl.objectives.feed import Feed, MetricNames, Pending, TrainerState, Updates
from jaxrl.objectives.grpo.batching import Batcher, Groups, stale
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.dynamic_sampling import Varied, choose_groups
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.grpo.format import GroupFormat
from jaxrl.objectives.grpo.judge import Judge
from jaxrl.objectives.grpo.judged import from_bytes, select_groups, to_bytes
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.objectives.grpo.rounds import Rounds
from jaxrl.objectives.rollout import Rollout, rollout_metric_names
from jaxrl.objectives.router import ROUTER_METRICS, load_balancing
from jaxrl.objectives.sampling.sampler import GroupSampler

logger = leader_logger(__name__)

# The loss and those of its metrics that mean something only if a completion is judged against others.
_NEED_A_GROUP = frozenset(
    {"loss", "cispo_clip_ratio", "vespo/phi_seq_mean"}
    | {f"clip_ratio/{name}" for name in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")}
)
# All of them are means over the policy's own samples, which those of another temperature are not.
_NEED_THE_POLICY = (
    _NEED_A_GROUP
    | {"entropy", "kl", "sampling/routing_difference", *ROUTER_METRICS}
    | {f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max")}
)
_UNFILLED = (
    "The last round of dynamic sampling left groups whose rewards are all equal. See dynamic_sampling/frac_unfilled; "
    "raise objective.max_sampling_rounds, or use prompts that the model solves only sometimes."
)


class RolloutFeed(Feed):
    samples = True

    def __init__(
        self,
        config: GRPOConfig,
        row_format: GroupFormat,
        rewards: Rewards | None,
        scorers: Sequence[Scorer],
        mesh: Mesh,
        shape: MicrobatchShape,
        datasets: Sequence[Dataset],
    ) -> None:
        """A plan, which judges nothing, gives no `rewards` and no `datasets`."""
        self._config, self._rewards, self._by_rows = config, rewards, row_sharding(mesh)
        self._format, self._scorers = row_format, scorers
        self.model_bytes = bytes_on_a_device([scorer.abstract_params for scorer in scorers])
        if rewards:
            columns = list(dict.fromkeys(name for dataset in datasets for name in dataset.columns))
            self._judge = Judge(config, row_format, rewards, columns, scorers)
        self._warned: Counter[str] = Counter()
        self.sampler = self._eval_sampler = GroupSampler(config, config.training_draw, row_format, mesh, datasets)
        if config.evaluation_draw != config.training_draw:
            self._eval_sampler = GroupSampler(config, config.evaluation_draw, row_format, mesh, datasets)
        self.kv_cache = max(self.sampler.kv_cache, self._eval_sampler.kv_cache, key=lambda cache: cache.bytes)
        self.evaluates_loss = config.evaluation_draw.temperature == config.temperature
        self._features = None
        if self.sampler.tiles and not row_format.rows_hold_pixels:
            self._features = SharedFeatures(row_format.setup, mesh, shape, self.sampler.rows, self.sampler.tiles)
            self.held_bytes = self._features.held_bytes * config.steps_per_generation
        balancing = load_balancing(config, row_format.model)
        self._batcher = Batcher(config, row_format, shape, self._features, bool(balancing and balancing.coefficient))

    def prepare(self, examples: Sequence[Example], number: int, *, training: bool) -> Pending:
        return self._prepare([examples], number, (), None, training=training)

    def prepare_steps(
        self, batches: Sequence[Sequence[Example]], number: int, spares: Iterable[Example], stored: bytes | None
    ) -> Pending:
        return self._prepare(batches, number, spares, stored, training=True)

    def metric_names(self) -> MetricNames:
        assert self._rewards
        count = self._config.evaluation_draw.generations
        omitted: frozenset[str] = frozenset()
        if not self.evaluates_loss:
            omitted = _NEED_THE_POLICY
        elif count == 1:
            omitted = _NEED_A_GROUP
        names = rollout_metric_names(self._rewards.names, count, has_tools=self._judge.has_tools)
        names |= self._rewards.built_in_metrics
        return MetricNames(names, self._rewards.may_log_metrics, omitted)

    def abstract_rows(self, rows: Packed) -> Packed:
        return self._features.abstract_rows(rows) if self._features else rows

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        inputs = abstract_like(self.sampler.blank_part(), self._by_rows)
        if self._features:
            yield from self._features.lowered(params, inputs.image_inputs)
            image_inputs = inputs.image_inputs._replace(pixels=None, features=self._features.abstract_part)
            inputs = inputs._replace(image_inputs=image_inputs)
        yield from self.sampler.lowered("sample", params, inputs)
        if self._eval_sampler is not self.sampler:
            yield from self._eval_sampler.lowered("sample_eval", params, inputs)
        for number, scorer in enumerate(self._scorers, 1):
            # The plan has counted the scorer's weights, which are arguments here, and not the policy's.
            beside = bytes_on_a_device(params) - bytes_on_a_device(scorer.abstract_params)
            yield f"reward_{number}", scorer.lowered(), beside

    def _prepare(
        self,
        batches: Sequence[Sequence[Example]],
        number: int,
        spares: Iterable[Example],
        stored: bytes | None,
        *,
        training: bool,
    ) -> Pending:
        config, sampler = self._config, self.sampler if training else self._eval_sampler
        prompts = [example for batch in batches for example in batch]
        bounds = [0, *itertools.accumulate(map(len, batches))]
        parts, shown = sampler.parts(prompts), config.num_completions_to_log if training else None

        def roll_out(params: Params, state: TrainerState) -> Updates:
            # The last update may still be running, and its time is not the sampler's.
            jax.block_until_ready(params)
            known = from_bytes(stored) if stored else ()
            warn = functools.partial(self._warn, step=state.global_step + int(training))
            rounds = Rounds(
                config, self._format, sampler, self._features, self._judge, params, state, number, training, known, warn
            )
            encoded = rounds.encode(parts)
            rollout = trained = rounds.add(prompts, encoded, shown)
            groups = Groups(rounds.prompts[: len(prompts)], rounds.judged[0].completions, rollout.advantages)
            if training and config.dynamic_sampling:
                groups, trained, rollout = self._replace_equal_groups(rounds, rollout, iter(spares))
            for warning in trained.warnings if training else ():
                warn(warning)
            samples = self._judge.samples(rollout, rounds.judged[0].verdicts, shown)

            def batch_of(own: slice) -> Batch[Packed]:
                is_as_encoded = not self._features or len(batches) == len(rounds.judged) == 1
                images = encoded if is_as_encoded else rounds.encode(sampler.parts([x[0] for x in groups.prompts[own]]))
                batch = self._batcher.batch(groups, own, images, has_rows=training or self.evaluates_loss)
                return batch._replace(rollout=rollout, samples=samples)

            first, *later = [batch_of(slice(*ends)) for ends in itertools.pairwise(bounds)] * config.num_iterations
            first = first._replace(stats=first.stats._replace(tokens=rounds.tokens), seconds=rounds.seconds)
            return Updates([first, *map(stale, later)], functools.partial(to_bytes, rounds.judged))

        return roll_out

    def _replace_equal_groups(
        self, rounds: Rounds, first: Rollout, spares: Iterator[Example]
    ) -> tuple[Groups, Rollout, Rollout]:
        """The groups to train on, their rollout, and the one to log: the first round's, which nothing has filtered."""

        def draw(count: int) -> Varied:
            prompts = list(itertools.islice(spares, count))
            return _varied(rounds.add(prompts, rounds.encode(self.sampler.parts(prompts)), shown=0))

        is_varied = _varied(first)
        chosen = choose_groups(is_varied, draw, self._config.max_sampling_rounds)
        judged = select_groups(rounds.judged, chosen)
        trained = self._judge.rollout(*judged)
        if unfilled := float(np.mean(~trained.advantages.any(1))):
            rounds.warn(_UNFILLED)
        counts = {
            "dynamic_sampling/rounds": len(rounds.judged),
            "dynamic_sampling/extra_prompts": len(rounds.prompts) - len(chosen),
            "dynamic_sampling/frac_unfilled": unfilled,
        }
        # A group that stays keeps its place, but a scale over the batch changes its advantages.
        advantages = np.where(is_varied[:, None], trained.advantages, 0)
        logged = dataclasses.replace(first, advantages=advantages, logged=[*first.logged, *counts.items()])
        prompts = [rounds.prompts[index] for index in chosen]
        return Groups(prompts, judged.completions, trained.advantages), trained, logged

    def _warn(self, warning: str, step: int) -> None:
        """Logs a warning the 1st, 10th, 100th time and so on, so that a long run is not buried."""
        self._warned[warning] += 1
        if str(count := self._warned[warning]).rstrip("0") == "1":
            logger.warning(f"Step {step}: {warning}" + (f" This has happened {count} times." if count > 1 else ""))


def _varied(rollout: Rollout) -> Varied:
    return np.asarray(rollout.advantages.any(1))

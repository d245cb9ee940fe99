"""The feed of an objective that trains on the model's own samples."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxrl.collate.rows import ImageInputs
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.example import Example
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host, leader_logger
from jaxrl.devices.placement import abstract_like, on_devices
from jaxrl.devices.sharding import shard_count
from jaxrl.errors import RunError
from jaxrl.inference.sampler import Completions, cache_bytes, sample
from jaxrl.models.base import Params
from jaxrl.objectives.feed import Feed, Pending, Updates
from jaxrl.objectives.grpo.features import SharedFeatures
from jaxrl.objectives.on_policy import OnPolicy, TrainerState
from jaxrl.training.job import Job
from jaxrl.training.step import Programs

logger = leader_logger(__name__)


class _Judged(NamedTuple):
    completions: Completions
    verdicts: list[Any]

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
        job: Job,
        grid: MicrobatchShape,
        programs: Programs,
        longest_prompt: int,
        most_tiles: int,
        stop_ids: tuple[int, ...],
    ) -> None:
        super().__init__(job, grid)
        assert isinstance(job.objective, OnPolicy)
        self.objective, self.programs, self.stop_ids = job.objective, programs, stop_ids
        shards = shard_count(job.mesh, "batch")
        share = -(-self.objective.batch_size // shards)
        self.rows = shards * min(share, self.objective.prompts_at_once or share)
        self.width = round_up(longest_prompt, job.model.length_multiple)
        self.sample = job.model.jit(self._sample, job.mesh, out_shardings=programs.everywhere)
        self.tiles, self.features = most_tiles, None
        if most_tiles and not self.objective.rows_hold_pixels:
            self.features = SharedFeatures(programs, grid, self.rows, most_tiles)
        self._warned: Counter[str] = Counter()

    @property
    def cache_bytes(self) -> int:
        group, tokens = self.objective.group_size, self.objective.sampling.max_new_tokens
        return cache_bytes(self.objective.model, self.job.mesh, self.rows, group, self.width, tokens)

    @property
    def held_bytes(self) -> int:
        return self.features.held_bytes if self.features else 0

    def abstract_rows(self, rows: Any) -> Any:
        return self.features.abstract_rows(rows) if self.features else rows

    def lowered(self, params: Params) -> Iterator[tuple[str, jax.stages.Lowered]]:
        *inputs, image_inputs = abstract_like(self.inputs([], range(self.rows), 0, 0, True), self.programs.by_rows)
        if self.features:
            yield from self.features.lowered(params, image_inputs)
            image_inputs = image_inputs._replace(pixels=None, features=self.features.abstract_part)
        yield "sample", self.sample.lower(params, *inputs, image_inputs)

    def inputs(
        self, prompts: Sequence[Example], rows: Sequence[int], first: int, number: int, training: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, ImageInputs | None]:
        """Those of the sampler's `rows`, for the prompts that start at place `first` of a batch."""
        members = [prompts[row : row + 1] for row in rows]
        ids, lengths = np.zeros((len(rows), self.width), np.int32), np.zeros(len(rows), np.int32)
        for row, member in enumerate(members):
            for example in member:
                ids[row, : len(example.prompt)], lengths[row] = example.prompt, len(example.prompt)
        names = np.array([(self.job.config.train.seed, training, number, first + row) for row in rows], np.uint32)
        images = self.objective.images
        return ids, lengths, names, images.image_inputs(members, ids, self.tiles) if images and self.tiles else None

    def prepare(
        self, examples: Sequence[Example], number: int, *, training: bool, record: bytes | None = None
    ) -> Pending:
        local = self.programs.local_rows(self.rows)
        parts = [
            self.inputs(prompts, local, index * self.rows, number, training)
            for index, prompts in enumerate(in_batches(examples, self.rows))
        ]

        def roll_out(params: Params, state: TrainerState) -> Updates:
            drawn, seen = [], []
            for part in parts:
                *inputs, image_inputs = on_devices(part, self.programs.by_rows)
                if self.features:
                    seen.append(image_inputs := stopping.launch(self.features.encode_images, params, image_inputs))
                if record is None:
                    drawn.append(stopping.fetch(stopping.launch(self.sample, params, *inputs, image_inputs)))
            judged = _Judged.from_bytes(record) if record else self._judge(examples, drawn, state)
            batches = self.objective.batches(examples, judged.completions, judged.verdicts, self.grid)
            for warning in batches[0].rollout.warnings if training else ():
                self._warn(warning, state.global_step + 1)
            if self.features:
                stopping.check()
                batches = self.features.added_to(batches, seen)
            return Updates(batches, judged.to_bytes)

        return roll_out

    def _judge(self, prompts: Sequence[Example], drawn: list[Completions], state: TrainerState) -> _Judged:
        completions = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(prompts)], *drawn)
        if not np.isfinite(completions.logps).all():
            raise RunError(
                f"After step {state.global_step}, the model's probabilities are non-finite. Check its weights, "
                "lower optimizer.learning_rate, or set model.dtype=float32."
            )
        judge = partial(self._judge_own_share, prompts, completions, state)
        verdicts = from_every_host(lambda: stopping.anywhere(judge))
        return _Judged(completions, [verdict for verdict in verdicts if verdict is not None])

    def _sample(
        self,
        params: Params,
        ids: Int[Array, "prompts length"],
        lengths: Int[Array, " prompts"],
        names: Int[Array, "prompts 4"],
        image_inputs: ImageInputs | None,
    ) -> Completions:
        def keys_of(name: Int[Array, "4"]) -> Array:
            # A key follows from the seed, the batch and the place in it, and so is the same on any mesh.
            key = jax.random.key(name[0])
            for part in name[1:]:
                key = jax.random.fold_in(key, part)
            return jax.random.split(key, self.objective.group_size)

        model, sampling, keys = self.objective.model, self.objective.sampling, jax.vmap(keys_of)(names)
        return sample(model, sampling, self.stop_ids, params, ids, lengths, keys, image_inputs)

    def _judge_own_share(self, prompts: Sequence[Example], completions: Completions, state: TrainerState) -> Any:
        host, hosts = jax.process_index(), jax.process_count()
        share = slice(len(prompts) * host // hosts, len(prompts) * (host + 1) // hosts)
        if not prompts[share]:
            return None
        own = Completions(*(array[share] for array in completions))
        return self.objective.judge(prompts[share], own, state)

    def _warn(self, warning: str, step: int) -> None:
        """At the 1st, 10th, 100th time and so on, so that a long run is not buried."""
        self._warned[warning] += 1
        if str(count := self._warned[warning]).rstrip("0") == "1":
            logger.warning(f"Step {step}: {warning}" + (f" This has happened {count} times." if count > 1 else ""))

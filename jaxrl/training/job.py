"""A config made concrete: the mesh, the model, the objective and the data, all before any weights load."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import TypeVar

import jax

from jaxrl.data.batching.order import Order
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.messages import is_image_part
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.store.preparation import NeedsTower
from jaxrl.data.store.reading import EvalRecords, Records, Splits
from jaxrl.devices.costs import microbatch_overhead
from jaxrl.devices.hosts import leader_logger, run_on_all_hosts
from jaxrl.devices.mesh import make_mesh
from jaxrl.devices.placement import local_rows
from jaxrl.devices.sharding import shard_count
from jaxrl.errors import UserError
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.digests import identify_weights
from jaxrl.hub.weights.loading import load_weights
from jaxrl.models.base import Params
from jaxrl.models.mesh_checks import require_expert_axis_fits
from jaxrl.models.sizes import active_parameter_count, expert_shares
from jaxrl.objectives import make_objective
from jaxrl.objectives.base import REFERENCE
from jaxrl.objectives.setup import EnvironmentFactories, Reward, Setup, Tool
from jaxrl.settings import listed
from jaxrl.training.config import Config
from jaxrl.training.geometry import Geometry
from jaxrl.training.optimizer import make_optimizer
from jaxrl.training.step import Programs

T = TypeVar("T")
RewardFunctions = Reward | Sequence[Reward]

logger = leader_logger(__name__)


class Job:
    def __init__(
        self,
        config: Config,
        devices: Sequence[jax.Device],
        reward_funcs: RewardFunctions | None = None,
        now: datetime | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: EnvironmentFactories | None = None,
        *,
        tower: bool | None = None,
    ) -> None:
        """`now` is the time for chat templates that write the date.

        `tower` decides on an optional vision tower if `model.vision` does not. `self.config` has the outcome.
        """
        self.mesh = make_mesh(config.mesh, devices)
        self.pretrained = open_pretrained(config, tower)
        if self.pretrained.has_optional_tower:
            config = with_tower(config, self.pretrained.has_vision)
        self.config = config
        self.model = self.pretrained.model(devices[0].platform, config.train.remat).for_length(config.data.max_length)
        require_expert_axis_fits(self.model, self.mesh)
        self.images = (
            ImageReader(self.pretrained, config.data, self.model.dtype) if self.pretrained.has_vision else None
        )
        setup = Setup(
            self.model,
            self.pretrained,
            config.data,
            config.train.batch_size,
            config.train.seed,
            self.images,
            now or datetime.now(),
            listed(reward_funcs),
            listed(tools),
            environment_factory,
        )
        self.objective = make_objective(config.objective, setup)

    def programs(self, steps: int = 1) -> Programs:
        """The programs of a run of that many steps, which only the update reads."""
        return Programs(self.objective, make_optimizer(self.config.optimizer), self.config.schedule(steps), self.mesh)

    @property
    def model_files(self) -> list[Pretrained]:
        """Those of every model that the run loads, in that order."""
        auxiliary = [each.pretrained for each in self.objective.auxiliary_models().values()]
        return list(dict.fromkeys([self.pretrained, *auxiliary, *self.objective.feed_models()]))

    def identify_weights(self, cache_dir: str | None) -> None:
        """Every host calls this before it asks for the digest of the model or of an auxiliary one."""
        for pretrained in self.model_files:
            identify_weights(pretrained, cache_dir)

    @property
    def reference_digest(self) -> str | None:
        """Identifies the reference, if there is one and it is not the starting model."""
        reference = self.objective.auxiliary_models().get(REFERENCE)
        digest = reference.pretrained.digest if reference else None
        return None if digest == self.pretrained.digest else digest

    def load_starting_weights(self, abstract: Params) -> Params:
        return load_weights(self.pretrained, self.model, abstract, self.config.train.seed)

    def read(
        self, *splits: str, train_data: Records | None = None, eval_data: EvalRecords | None = None
    ) -> dict[str, Dataset]:
        """Opens and encodes those of the splits `train` and `eval` that have data. Every host calls this."""
        opened = open_splits(self.config, *splits, train_data=train_data, eval_data=eval_data)
        return run_on_all_hosts(lambda: self.encode(opened))

    def encode(self, splits: Splits, *, is_stored: bool = False) -> dict[str, Dataset]:
        """Encodes and checks the records, and logs their findings. A stored run may have begun beside video."""
        datasets = splits.read(replace(self.objective.preparation(), refuses_video=not is_stored))
        for dataset in datasets.values():
            for warning in dataset.report.warnings():
                logger.warning(warning)
            if self.images and not dataset.tiles.any() and not self.config.objective.brings_images:
                logger.warning(
                    f"{dataset.report.source} has no images. Name their column in data.columns: {{image: NAME}}."
                )
        return {split: self.objective.format.arrange(dataset) for split, dataset in datasets.items()}

    def order(self, dataset: Dataset) -> Order:
        train, row_format = self.config.train, self.objective.format
        seed = train.seed if self.config.data.shuffle and not row_format.spans_records else None
        return Order(len(dataset.examples), train.batch_size, seed, row_format.shuffled_together(dataset))

    def steps(self, order: Order) -> int:
        return self.config.steps(order.steps_per_epoch)

    @cached_property
    def microbatch_rows(self) -> int:
        """The rows of one microbatch, over all devices."""
        shards, size = shard_count(self.mesh, "batch"), self.config.train.microbatch_size
        share = math.ceil(self.config.train.batch_size / shards)
        least = share if self.config.objective.needs_whole_batch else 1
        if size and size < least:
            raise UserError(
                f"train.microbatch_size is {size}, but this loss sorts across the batch, which cannot be split. "
                f"Set it to {least}, or leave it out."
            )
        return shards * (size or max(least, min(share, self.objective.format.default_microbatch_size)))

    @property
    def widest_row(self) -> int:
        return round_up(self.objective.format.widest_row, self.model.length_multiple)

    def microbatch_shape(self, *datasets: Dataset) -> MicrobatchShape:
        """The shapes that serve all of `datasets`, chosen to suit the first."""
        return replace(self.whole_shape(*datasets), local_rows=local_rows(self.mesh, self.microbatch_rows))

    def whole_shape(self, *datasets: Dataset) -> MicrobatchShape:
        """The same with the rows of all hosts."""
        rows, row_format = self.microbatch_rows, self.objective.format
        if geometry := self.geometry(*datasets):
            shape = geometry.shape()
        else:
            longest = round_up(self._longest(datasets), self.model.length_multiple)
            shape = MicrobatchShape(rows, max(longest, self.widest_row if row_format.fixed_row_length else 0), ())
        tiles = max(row_format.tiles_per_row(dataset, shape.length) for dataset in datasets)
        return replace(shape, local_rows=tuple(range(rows)), tiles=tiles)

    def geometry(self, *datasets: Dataset) -> Geometry | None:
        """What the widths are chosen from. None where there is nothing to choose."""
        row_format, rows = self.objective.format, self.microbatch_rows
        if row_format.fixed_row_length or self.config.objective.needs_whole_batch:
            return None
        overhead = microbatch_overhead(self.mesh, *expert_shares(self.model))
        widest = row_format.widest_row_for(max(int(dataset.lengths.max()) for dataset in datasets))
        return Geometry(
            sizes=datasets[0].sizes,
            order=self.order(datasets[0]),
            longest=self._longest(datasets),
            widest=round_up(widest, self.model.length_multiple),
            multiple=self.model.length_multiple,
            rows=rows,
            packs=row_format.packs,
            overhead=overhead * shard_count(self.mesh, "batch") / rows,
            flops_per_slot=6 * active_parameter_count(self.model),
            shares=row_format.used_shares,
        )

    def _longest(self, datasets: Sequence[Dataset]) -> int:
        needs = [(dataset, self.objective.format.most_slots(dataset)) for dataset in datasets]
        dataset, slots = max(needs, key=lambda need: need[1].max())
        longest, limit = int(slots.max()), self.config.data.row_length
        if limit and longest > limit:
            raise UserError(
                f"{dataset.place(int(slots.argmax()))} needs a row of {longest} tokens, but "
                f"data.row_length is {limit}. Raise it or leave it out, or lower data.max_length."
            )
        return longest


def open_pretrained(config: Config, tower: bool | None = None) -> Pretrained:
    """The config's model. A setting for images, or one in a sample prompt, calls for its tower."""
    turns = [turn for prompt in config.train.sample_prompts if not isinstance(prompt, str) for turn in prompt]
    parts = [part for turn in turns for part in listed(turn.get("content")) or ()]
    is_called_for = config.data.image_settings or config.objective.brings_images or any(map(is_image_part, parts))
    if tower is None and is_called_for:
        tower = True
    languages = config.data.model_dump(include={"src_lang", "tgt_lang"})
    return Pretrained(config.model, config.data.processor_kwargs, languages, tower=tower, head=config.objective.head)


def with_tower(config: Config, vision: bool) -> Config:
    """`config` with that value for `model.vision`."""
    return config.model_copy(update={"model": config.model.model_copy(update={"vision": vision})})


def open_splits(
    config: Config, *names: str, train_data: Records | None = None, eval_data: EvalRecords | None = None
) -> Splits:
    """The config's data, of which nothing is read yet."""
    given = {"train": train_data, "eval": eval_data}
    return Splits(config.data, names, given, config.train.seed, config.train.cache_dir)


def job_for_its_data(make_job: Callable[..., Job], read: Callable[[Job], T]) -> tuple[Job, T]:
    """A job with what `read` makes of its data. At the first image, a job that awaited one gives way to a new one.

    So text costs no second pass. Nothing here waits for another host, which may have found otherwise.
    """
    job = make_job()
    try:
        return job, read(job)
    except NeedsTower as found:
        logger.info(f"{found.place} has an image, so the vision tower is loaded.")
    job = make_job(tower=True)
    return job, read(job)

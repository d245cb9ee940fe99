"""A config made concrete: the mesh, the model, the objective and the data, all before any weights load."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from jaxrl.data.dataset import Dataset
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.order import Order
from jaxrl.data.packing import Grid, best_row_length, round_up
from jaxrl.errors import UserError
from jaxrl.models.base import Params
from jaxrl.models.pretrained import Pretrained
from jaxrl.models.sharding import shard_count
from jaxrl.models.weights import load_weights
from jaxrl.objectives import objective_for
from jaxrl.objectives.on_policy import OnPolicy, RewardFunction
from jaxrl.settings import listed
from jaxrl.training.config import Config
from jaxrl.training.hosts import leader_logger, together
from jaxrl.training.mesh import make_mesh
from jaxrl.training.optimizer import make_optimizer, make_schedule
from jaxrl.training.reading import Rows, read_datasets
from jaxrl.training.step import Programs

RewardFunctions = RewardFunction | Sequence[RewardFunction]

logger = leader_logger(__name__)

_SAMPLED_BATCHES = 16


class Job:
    def __init__(self, config: Config, devices: Sequence[Any], reward_funcs: RewardFunctions | None = None) -> None:
        self.config = config
        self.mesh = make_mesh(config.mesh, devices)
        self.pretrained = Pretrained(
            config.model, config.data.processor_kwargs, config.data.model_dump(include={"src_lang", "tgt_lang"})
        )
        self.model = self.pretrained.model(devices[0].platform, config.train.remat)
        images = ImageReader(self.pretrained, config.data, self.model.dtype) if self.pretrained.has_vision else None
        data = images.row_limits if images else config.data
        self.objective = objective_for(config.objective.name, self.pretrained)(
            config.objective, data, self.model, config.train.batch_size, self.pretrained, config.train.seed, images
        )
        if reward_funcs is not None:
            if not isinstance(self.objective, OnPolicy):
                raise UserError(f"reward_funcs has no effect on {config.objective.name}. Leave it out, or use grpo.")
            self.objective = replace(self.objective, reward_funcs=listed(reward_funcs))

    def programs(self, steps: int) -> Programs:
        """The programs of a run of that many steps."""
        config = self.config.optimizer
        peak = self.objective.default_learning_rate if config.learning_rate is None else config.learning_rate
        return Programs(self.objective, make_optimizer(config), make_schedule(config, peak, steps), self.mesh)

    def load_starting_weights(self, abstract: Params) -> Params:
        return load_weights(self.pretrained, self.model, abstract, self.config.train.seed)

    def read(
        self, *splits: str, train_data: Rows | None = None, eval_data: Rows | None = None, now: datetime | None = None
    ) -> dict[str, Dataset]:
        """Those of the splits `train` and `eval` that have data, encoded and checked, with their findings logged."""

        def read() -> dict[str, Dataset]:
            given = {"train": train_data, "eval": eval_data}
            datasets = read_datasets(self.config, self.objective, splits, given, now or datetime.now())
            for dataset in datasets.values():
                for warning in dataset.report.warnings():
                    logger.warning(warning)
                if self.objective.images and not dataset.tiles.any():
                    logger.warning(
                        f"{dataset.report.source} has no images. Name their column in data.columns: {{image: NAME}}."
                    )
            return {split: self.objective.arrange(dataset) for split, dataset in datasets.items()}

        return together(read)

    def order(self, dataset: Dataset) -> Order:
        seed = self.config.train.seed if self.objective.shuffles else None
        return Order(len(dataset.examples), self.config.train.batch_size, seed)

    def steps(self, order: Order) -> int:
        train = self.config.train
        batches = math.ceil(round((train.epochs or 1) * order.steps_per_epoch, 6))
        return train.steps or batches * self.objective.updates_per_batch

    @cached_property
    def microbatch_rows(self) -> int:
        """The rows of one microbatch, over all devices."""
        shards, size = shard_count(self.mesh, "batch"), self.config.train.microbatch_size
        share = -(-self.config.train.batch_size // shards)
        least = share if self.objective.needs_whole_batch else 1
        if size and size < least:
            raise UserError(
                f"train.microbatch_size is {size}, but this loss sorts across the batch, which cannot be split. "
                f"Set it to {least}, or leave it out."
            )
        return shards * (size or max(least, min(share, self.objective.default_microbatch_size)))

    @property
    def widest_row(self) -> int:
        return round_up(self.objective.widest_row, self.model.length_multiple)

    def grid(self, programs: Programs, *datasets: Dataset) -> Grid:
        """The one microbatch shape that serves all of `datasets`, chosen to suit the first."""
        rows, multiple = self.microbatch_rows, self.model.length_multiple
        dataset = max(datasets, key=lambda dataset: dataset.sizes.max())
        longest = int(dataset.sizes.max())
        if fixed := self.objective.fixed_row_length:
            # Under `text_only`, several images may outgrow a width that the limits alone decided.
            if longest > fixed and self.config.data.row_length:
                raise UserError(
                    f"{dataset.place(int(dataset.sizes.argmax()))} needs a row of {longest} tokens, but "
                    f"data.row_length is {fixed}. Raise it or leave it out, or lower data.max_length."
                )
            length = max(self.widest_row, round_up(longest, multiple))
        elif self.objective.packs and not self.objective.needs_whole_batch:
            order = self.order(datasets[0])
            batches = [datasets[0].sizes[order[step]].tolist() for step in range(_SAMPLED_BATCHES)]
            narrowest = round_up(longest, multiple)
            stride = round_up(max((self.widest_row - narrowest) // 64, 1), multiple)
            length = best_row_length(batches, range(narrowest, max(narrowest, self.widest_row) + 1, stride), rows)
        else:
            length = round_up(longest, multiple)
        tiles = max(self.objective.tiles_per_row(dataset, length) for dataset in datasets)
        return Grid(rows, length, programs.local_rows(rows), tiles)

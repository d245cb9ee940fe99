"""What a frozen vision tower saw for the sampler, kept on the devices for the policy and the reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.collate.rows import Pictures, map_pictures
from jaxrl.data.packing import Grid
from jaxrl.models.base import Params
from jaxrl.models.sharding import bytes_on_a_device
from jaxrl.models.vision.model import Features
from jaxrl.objectives.base import Batch
from jaxrl.training.step import Programs, on_devices


class SharedFeatures:
    def __init__(self, programs: Programs, grid: Grid, rows: int, tiles: int) -> None:
        """The sampler takes a batch in parts of `rows` prompts, each with up to `tiles` tiles."""
        model, self._by_rows, self._grid = programs.objective.model, programs.by_rows, grid
        self._parts = -(-programs.objective.batch_size // rows)
        tower = model.spec.vision.tower
        self.abstract_part = jax.ShapeDtypeStruct(
            (rows, tiles, tower.positions, tower.width), model.dtype, sharding=self._by_rows
        )
        self.see = model.jit(model.see, programs.mesh, out_shardings=self._by_rows, keep_unused=True)
        self._gather = model.jit(_gather, programs.mesh, out_shardings=self._by_rows)

    @property
    def held_bytes(self) -> int:
        """A batch's features lie on the devices twice: in the sampler's order, and in that of the update's rows."""
        return 2 * self._parts * bytes_on_a_device(self.abstract_part)

    def added_to(self, batches: list[Batch], seen: Sequence[Pictures]) -> list[Batch]:
        """The updates on one rollout, with features in place of their places."""
        # A short batch repeats a part, to keep the one compiled shape.
        parts = [seen[min(n, len(seen) - 1)].features for n in range(self._parts)]

        def fetch(pictures: Pictures) -> Pictures:
            return pictures._replace(
                places=None, features=self._gather(parts, on_devices(pictures.places, self._by_rows))
            )

        rows = [map_pictures(fetch, microbatch.rows) for microbatch in batches[0].microbatches]
        return [
            batch._replace(microbatches=[x._replace(rows=y) for x, y in zip(batch.microbatches, rows, strict=True)])
            for batch in batches
        ]

    def abstract_rows(self, rows: Any) -> Any:
        part = self.abstract_part
        features: Any = part.update(shape=(self._grid.rows, self._grid.tiles, *part.shape[2:]))
        return map_pictures(lambda pictures: pictures._replace(places=None, features=features), rows)

    def lowered(self, params: Params, pictures: Pictures) -> Iterator[tuple[str, jax.stages.Lowered]]:
        yield "see", self.see.lower(params, pictures)
        places = jax.ShapeDtypeStruct((self._grid.rows, self._grid.tiles, 2), jnp.int32, sharding=self._by_rows)
        yield "gather", self._gather.lower([self.abstract_part] * self._parts, places)


def _gather(parts: list[Features], places: Int[Array, "rows tiles 2"]) -> Features:
    return jnp.concatenate(parts)[places[..., 0], places[..., 1]]

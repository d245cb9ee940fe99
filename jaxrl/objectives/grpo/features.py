"""What a frozen vision tower saw for the sampler, kept on the devices for the policy and the reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.collate.rows import ImageInputs, map_image_inputs
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.devices.placement import on_devices
from jaxrl.devices.sharding import bytes_on_a_device
from jaxrl.models.base import Params
from jaxrl.models.vision.model import Features
from jaxrl.objectives.base import Batch
from jaxrl.training.step import Programs


class SharedFeatures:
    def __init__(self, programs: Programs, grid: MicrobatchShape, rows: int, tiles: int) -> None:
        """The sampler takes a batch in parts of `rows` prompts, each with up to `tiles` tiles."""
        model, self._by_rows, self._grid = programs.objective.model, programs.by_rows, grid
        self._parts = -(-programs.objective.batch_size // rows)
        tower = model.spec.vision.tower
        self.abstract_part = jax.ShapeDtypeStruct(
            (rows, tiles, tower.positions, tower.width), model.dtype, sharding=self._by_rows
        )
        self.encode_images = model.jit(
            model.encode_images, programs.mesh, out_shardings=self._by_rows, keep_unused=True
        )
        self._gather = model.jit(_gather, programs.mesh, out_shardings=self._by_rows)

    @property
    def held_bytes(self) -> int:
        """A batch's features lie on the devices twice: in the sampler's order, and in that of the update's rows."""
        return 2 * self._parts * bytes_on_a_device(self.abstract_part)

    def added_to(self, batches: list[Batch], seen: Sequence[ImageInputs]) -> list[Batch]:
        """The updates on one rollout, with features in place of their places."""
        # A short batch repeats a part, to keep the one compiled shape.
        parts = [seen[min(n, len(seen) - 1)].features for n in range(self._parts)]

        def fetch(image_inputs: ImageInputs) -> ImageInputs:
            return image_inputs._replace(
                places=None, features=self._gather(parts, on_devices(image_inputs.places, self._by_rows))
            )

        rows = [map_image_inputs(fetch, microbatch.rows) for microbatch in batches[0].microbatches]
        return [
            batch._replace(microbatches=[x._replace(rows=y) for x, y in zip(batch.microbatches, rows, strict=True)])
            for batch in batches
        ]

    def abstract_rows(self, rows: Any) -> Any:
        part = self.abstract_part
        features: Any = part.update(shape=(self._grid.rows, self._grid.tiles, *part.shape[2:]))
        return map_image_inputs(lambda image_inputs: image_inputs._replace(places=None, features=features), rows)

    def lowered(self, params: Params, image_inputs: ImageInputs) -> Iterator[tuple[str, jax.stages.Lowered]]:
        yield "see", self.encode_images.lower(params, image_inputs)
        places = jax.ShapeDtypeStruct((self._grid.rows, self._grid.tiles, 2), jnp.int32, sharding=self._by_rows)
        yield "gather", self._gather.lower([self.abstract_part] * self._parts, places)


def _gather(parts: list[Features], places: Int[Array, "rows tiles 2"]) -> Features:
    return jnp.concatenate(parts)[places[..., 0], places[..., 1]]

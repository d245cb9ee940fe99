"""What a frozen vision tower computed for the sampler, kept on the devices for the policy and the reference."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from jaxrl.collate.rows import PADDING, ImageInputs, Packed
from jaxrl.data.batching.packing import MicrobatchShape, round_up
from jaxrl.data.example import Example
from jaxrl.devices import stopping
from jaxrl.devices.placement import on_devices, row_sharding
from jaxrl.devices.sharding import bytes_on_a_device
from jaxrl.inference.engine.programs import PromptRows
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.vision.model import Features, VisionLanguageModel
from jaxrl.objectives.batches import Microbatch
from jaxrl.objectives.setup import Setup


class SharedFeatures:
    def __init__(self, setup: Setup[LanguageModel], mesh: Mesh, shape: MicrobatchShape, rows: int, tiles: int) -> None:
        """The sampler takes a batch in parts of `rows` prompts, each with up to `tiles` tiles."""
        model = setup.model
        assert isinstance(model, VisionLanguageModel)
        self._by_rows, self._shape = row_sharding(mesh), shape
        self._parts = round_up(setup.batch_size, rows) // rows
        self.abstract_part = jax.ShapeDtypeStruct(
            (rows, tiles, *model.spec.vision.features), model.dtype, sharding=self._by_rows
        )
        self.encode_images = model.jit(model.encode_images, mesh, out_shardings=self._by_rows, keep_unused=True)
        self._gather = model.jit(_gather, mesh, out_shardings=self._by_rows)

    @property
    def held_bytes(self) -> int:
        """A batch's features lie on the devices twice: in the sampler's order, and in that of the update's rows."""
        return 2 * self._parts * bytes_on_a_device(self.abstract_part)

    def encode(self, params: Params, parts: Sequence[PromptRows]) -> list[PromptRows]:
        """The sampler's `parts` on the devices, with the tower's features in place of their pixels."""
        return [
            part._replace(image_inputs=stopping.launch(self.encode_images, params, part.image_inputs))
            for part in on_devices(parts, self._by_rows)
        ]

    def added_to(
        self,
        microbatches: Sequence[Microbatch[Packed]],
        encoded: Sequence[PromptRows],
        groups: Sequence[Example],
        owners: Sequence[int],
    ) -> list[Microbatch[Packed]]:
        """The microbatches of `groups`, with their images' features. `owners` has the number of each group's prompt."""
        # A short batch repeats a part, to keep the one compiled shape.
        features = [part.image_inputs.features for part in encoded if part.image_inputs]
        parts = [features[min(number, len(features) - 1)] for number in range(self._parts)]

        def with_features(packed: Packed) -> Packed:
            indices = np.zeros((len(packed.tokens), self._shape.tiles, 2), np.int32)
            for row, numbers in enumerate(packed.example.tolist()):
                members = [number for number in dict.fromkeys(numbers) if number != PADDING]
                found = [(owners[member], tile) for member in members for tile in range(groups[member].tiles)]
                indices[row, : len(found)] = np.reshape(found, (-1, 2))
            return _with_features(packed, self._gather(parts, on_devices(indices, self._by_rows)))

        return [Microbatch(with_features(rows), shared) for rows, shared in microbatches]

    def abstract_rows(self, rows: Packed) -> Packed:
        part = self.abstract_part
        return _with_features(rows, part.update(shape=(self._shape.rows, self._shape.tiles, *part.shape[2:])))

    def lowered(self, params: Params, image_inputs: ImageInputs) -> Iterator[tuple[str, jax.stages.Lowered, int]]:
        yield "see", self.encode_images.lower(params, image_inputs), 0
        indices = jax.ShapeDtypeStruct((self._shape.rows, self._shape.tiles, 2), jnp.int32, sharding=self._by_rows)
        yield "gather", self._gather.lower([self.abstract_part] * self._parts, indices), 0


def _with_features(packed: Packed, features: PyTree) -> Packed:
    assert packed.image_inputs
    return packed._replace(image_inputs=packed.image_inputs._replace(features=features))


def _gather(parts: list[Features], indices: Int[Array, "rows tiles 2"]) -> Features:
    """The features at each pair of a prompt's number and a tile's."""
    return jnp.concatenate(parts)[indices[..., 0], indices[..., 1]]

"""What a vision-language family has to say about itself. Each file in `families` has a subclass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from flax import nnx

from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.naming import Naming
from jaxrl.models.vision.tiling import Tiler

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class VisionSpec(ABC):
    """A tower, which makes features of an image's square tiles, and the connector that makes embeddings of those."""

    image_token: int

    @property
    @abstractmethod
    def tile_size(self) -> int:
        """In pixels."""

    @property
    @abstractmethod
    def tokens_per_tile(self) -> int: ...

    @property
    @abstractmethod
    def features(self) -> tuple[int, int]:
        """How many the tower makes of a tile, and their width."""

    @abstractmethod
    def build_tower(self) -> nnx.Module:
        """It takes `ImageInputs`, a type, a `Remat` and a `Kernel`, and gives `[rows, tiles, *features]`."""

    @abstractmethod
    def build_connector(self, width: int) -> nnx.Module:
        """It gives `[rows, tiles, tokens_per_tile, n * width]`: the embeddings, then what is added after each layer."""

    @abstractmethod
    def naming(self) -> Naming:
        """The names of the weights under `vision` and `connector`, and how the family's files spell all names."""

    @abstractmethod
    def tiler(self, processor: Any, tokenizer: "PreTrainedTokenizerBase") -> Tiler: ...

    @abstractmethod
    def flops(self, tiles: int, pairs: int) -> int:
        """Of the tower's forward pass over that many tiles, of which that many ordered `pairs` share an image."""

    @property
    def is_packed(self) -> bool:
        """Whether the tower reads an image's tiles together, and so needs their places."""
        return True

    @property
    def has_newline(self) -> bool:
        """Whether a learnt embedding ends each line of an image."""
        return False

    @property
    def stand_in_token(self) -> int:
        """The id that the decoder looks up in the place of an image's."""
        return 0


@dataclass(frozen=True)
class VisionLanguageSpec(DecoderSpec):
    """A decoder with a vision tower."""

    vision: VisionSpec = field(kw_only=True)

"""The class that runs each `model_type`."""

from typing import Any

from jaxrl.models.base import Model
from jaxrl.models.decoder.gemma3 import Gemma3Text
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import FAMILIES
from jaxrl.models.seq2seq import spec as seq2seq
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.vision import spec as vision
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.models.xlnet.model import PermutationModel

MODELS: dict[str, type[Model[Any]]] = {
    **dict.fromkeys(FAMILIES, LanguageModel),
    "gemma3": Gemma3Text,
    **dict.fromkeys(vision.FAMILIES, VisionLanguageModel),
    **dict.fromkeys(seq2seq.FAMILIES, EncoderDecoder),
    "xlnet": PermutationModel,
}

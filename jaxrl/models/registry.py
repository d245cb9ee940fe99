"""The class that runs each `model_type`."""

from jaxrl.models.decoder.families import FAMILIES
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.seq2seq import spec as seq2seq
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.vision import families as vision
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.models.xlnet.model import PermutationModel
from jaxrl.models.xlnet.spec import XLNetSpec

AnyModel = LanguageModel | EncoderDecoder | PermutationModel
AnySpec = DecoderSpec | seq2seq.EncoderDecoderSpec | XLNetSpec

MODELS: dict[str, type[AnyModel]] = {
    **dict.fromkeys(FAMILIES, LanguageModel),
    **{name: VisionLanguageModel for name in vision.FAMILIES if name not in FAMILIES},
    **dict.fromkeys(seq2seq.FAMILIES, EncoderDecoder),
    "xlnet": PermutationModel,
}
OPTIONAL_TOWERS = vision.FAMILIES.keys() & FAMILIES.keys()
"""The families that `MODELS` runs on text, and `VisionLanguageModel` with their tower."""

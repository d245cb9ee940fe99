"""The paths by which a checkpoint stores weights. `python -m tests.stored.weight_paths` adds those of new families."""

import json
from pathlib import Path

from flax.traverse_util import flatten_dict

from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.models.xlnet.model import PermutationModel
from tests import tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.models import families

STORED = Path(__file__).with_name("weight_paths.jsonl")


def models():
    """The class and the `config.json` of a tiny model of each family."""
    for name in families.FAMILIES | families.NEWER_FAMILIES:
        yield name, LanguageModel, families.settings_of(name)
    for name in ("idefics3", "llava", "llava_next"):
        yield name, VisionLanguageModel, tiny_vision.settings_of(name)[0]
    for name, (settings, *_) in tiny_vision.NEWER_FAMILIES.items():
        yield name, VisionLanguageModel, settings
    for name, settings in tiny_seq2seq.FAMILIES.items():
        yield name, EncoderDecoder, settings | {"vocab_size": 16}
    yield "xlnet", PermutationModel, tiny_xlnet.SETTINGS


def paths_of(kind, settings):
    shapes = flatten_dict(kind(kind.read_spec(settings)).shapes, sep=".")
    return {path: "x".join(map(str, shapes[path].shape)) for path in sorted(shapes)}


def stored():
    return dict(map(json.loads, STORED.read_text().splitlines()))


if __name__ == "__main__":
    known = stored()
    with STORED.open("a") as file:
        for name, kind, settings in models():
            if name not in known:
                file.write(json.dumps([name, paths_of(kind, settings)]) + "\n")

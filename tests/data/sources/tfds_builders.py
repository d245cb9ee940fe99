"""Small TensorFlow datasets. Defining a builder registers its name."""

import io
from typing import ClassVar

import numpy as np
from PIL import Image

from jaxrl.data.sources.tfds import import_tfds
from tests import tiny, tiny_seq2seq

tfds = import_tfds()
features = tfds.features

PAIRS = [
    {
        "prompt": [tiny.user("é?"), tiny.assistant("ü"), tiny.user(row["prompt"])][2 * (n % 2) :],
        "chosen": [tiny.assistant(row["chosen"])],
        "rejected": [tiny.assistant(row["rejected"])],
    }
    for n, row in enumerate(tiny.text_pairs(10))
]
SENTENCES = [{"en": row["source"], "ro": row["target"]} for row in tiny_seq2seq.pairs(4)]
Image.new("RGB", (3, 2), "red").save(_png := io.BytesIO(), "PNG")
PNG = _png.getvalue()


class _Listed(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=self.features(), disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples(self.rows()), "validation": self._generate_examples(self.rows()[:2])}

    def _generate_examples(self, rows):
        yield from enumerate(rows)


class TinyPairs(_Listed):
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name="all"), tfds.core.BuilderConfig(name="backwards")]

    def features(self):
        turns = {name: features.Sequence({"role": features.Text(), "content": features.Text()}) for name in PAIRS[0]}
        return features.FeaturesDict(turns)

    def rows(self):
        return PAIRS if self.builder_config.name == "all" else PAIRS[::-1]


class TinySentences(_Listed):
    def features(self):
        return features.Translation(["en", "ro"])

    def rows(self):
        return SENTENCES


class TinyKinds(_Listed):
    def features(self):
        return features.FeaturesDict(
            {
                "string": features.Tensor(shape=(), dtype=np.str_),
                "score": features.Scalar(np.float32),
                "label": features.ClassLabel(names=["no", "yes"]),
                "list": features.Sequence(features.Text()),
                "none": features.Sequence(features.Text()),
                "image": features.Image(),
                "translation": features.TranslationVariableLanguages(["en", "ro"]),
            }
        )

    def rows(self):
        row = {"string": "é007", "score": 0.5, "label": "yes", "list": ["a", "b"], "none": []}
        return [row | {"image": io.BytesIO(PNG), "translation": {"en": "yes", "ro": "da"}}]

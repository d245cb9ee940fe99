"""A tiny XLNet with its tokenizer, and text for it, made without torch or a network."""

import json
import random
import string
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

from jaxrl.collate.permutation import local_perm
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import load_weights
from jaxrl.models.xlnet.memory import Memory
from jaxrl.models.xlnet.model import PermutationModel
from tests.recorded.scores import SCORES

SPECIAL = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
UNK, CLS, SEP, PAD, EOD = (SPECIAL.index(token) for token in ("<unk>", "<cls>", "<sep>", "<pad>", "<eod>"))
# Each letter is a piece, so a word has as many pieces as letters.
PIECES = [*SPECIAL, *(f"▁{letter}" for letter in string.ascii_lowercase), *string.ascii_lowercase, "▁", ",", "語"]
SETTINGS = {
    "model_type": "xlnet",
    "architectures": ["XLNetLMHeadModel"],
    "vocab_size": len(PIECES),
    "d_model": 16,
    "n_layer": 2,
    "n_head": 4,
    "d_inner": 24,
    "dropout": 0.0,
}
VARIATIONS = {
    "plain": {},
    "untied": {"tie_word_embeddings": False, "clamp_len": 4, "ff_activation": "relu", "layer_norm_eps": 0.01},
}
# The loss on `inputs()` in transformers.
RECORDED = SCORES["xlnet"]
MEMORY, REUSE = 8, 6


def write_tokenizer(folder, **changes):
    from transformers import XLNetTokenizer

    XLNetTokenizer(vocab=[(piece, -1.0) for piece in PIECES], **changes).save_pretrained(folder)
    return folder


def random_weights(settings, seed=0):
    rng = np.random.RandomState(seed)
    width, mlp, vocabulary = settings["d_model"], settings["d_inner"], settings["vocab_size"]
    heads = (settings["n_head"], width // settings["n_head"])
    layer = {f"rel_attn.{name}": (width, *heads) for name in "qkvor"} | {"rel_attn.seg_embed": (2, *heads)}
    layer |= {f"rel_attn.r_{name}_bias": heads for name in "wrs"}
    layer |= {f"{part}.layer_norm.{name}": (width,) for part in ("rel_attn", "ff") for name in ("weight", "bias")}
    layer |= {"ff.layer_1.weight": (mlp, width), "ff.layer_1.bias": (mlp,)}
    layer |= {"ff.layer_2.weight": (width, mlp), "ff.layer_2.bias": (width,)}
    shapes = {"transformer.word_embedding.weight": (vocabulary, width), "transformer.mask_emb": (1, 1, width)}
    shapes |= {f"transformer.layer.{n}.{name}": layer[name] for n in range(settings["n_layer"]) for name in layer}
    shapes["lm_loss.bias"] = (vocabulary,)
    if not settings.get("tie_word_embeddings", True):
        shapes["lm_loss.weight"] = (vocabulary, width)
    return {name: rng.normal(name.endswith("norm.weight"), 0.3, x).astype("float32") for name, x in shapes.items()}


def write_model(folder, **changes):
    settings = SETTINGS | changes
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    safetensors.numpy.save_file(random_weights(settings), folder / "model.safetensors", {"format": "pt"})
    return folder


def lines(count, seed=0):
    """Records of a few words from a small lexicon."""
    rng = random.Random(seed)
    words = ["a", "i", "be", "go", "to", "the", "fox", "jump"]
    return [{"text": " ".join(rng.choices(words, k=rng.randint(1, 5)))} for _ in range(count)]


def load(folder, **options):
    pretrained, mesh = Pretrained(ModelConfig(name=folder)), make_mesh(MeshConfig(fsdp=1), jax.devices())
    model = PermutationModel(pretrained.spec, **options)
    return model, load_weights(pretrained, model, model.abstract_params(mesh))


class Inputs(NamedTuple):
    batch: dict
    segment_ids: np.ndarray
    is_reversed: np.ndarray
    memory: Memory


def inputs(seed=0, *, bi_data=True, remembered=MEMORY):
    """Four rows of 12 tokens with 5 slots. The last row is padded, and leaves slots unused."""
    rng = np.random.RandomState(seed)
    ids = rng.randint(len(SPECIAL), len(PIECES), (4, 12))
    ids[:, [7, 10, 11]], ids[3, :5] = [SEP, SEP, CLS], PAD
    ranks = np.argsort(rng.rand(4, 12))
    is_target = ids >= len(SPECIAL)
    is_target[:3] &= np.isin(np.arange(12), [0, 3, 4, 6, 9])
    is_target[3, 5] = False
    masks = [local_perm(None, x, x, y, 12, pad_id=PAD, order=z) for x, y, z in zip(ids, is_target, ranks, strict=True)]
    mapping = np.array([np.pad(np.eye(12)[row], ((0, 5 - row.sum()), (0, 0))) for row in is_target], np.float32)
    batch = {
        "input_ids": ids,
        "perm_mask": np.array([mask.perm_mask for mask in masks], bool),
        "target_mapping": mapping,
        "labels": np.where(mapping.any(-1), np.take_along_axis(ids, mapping.argmax(-1), 1), -100),
    }
    states = rng.normal(size=(SETTINGS["n_layer"], 4, MEMORY, SETTINGS["d_model"])).astype(np.float32)
    memory = Memory(states, np.tile(np.arange(MEMORY) >= MEMORY - remembered, (4, 1)))
    return Inputs(batch, np.tile([0] * 8 + [1] * 3 + [2], (4, 1)), np.arange(4) >= (2 if bi_data else 4), memory)

"""Tiny encoder-decoders with transformers' own tokenizers, whose words are the letters a to h."""

import json
import random
import zlib

import numpy as np
import safetensors.numpy
import transformers
from flax.traverse_util import flatten_dict

from jaxrl.models.base import at_layer
from jaxrl.models.seq2seq.model import EncoderDecoder

LETTERS = "abcdefgh"
_T5 = {"d_model": 32, "d_kv": 4, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "dropout_rate": 0.1}
_T5 |= {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
_BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 40}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "max_position_embeddings": 64}
_BART |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {
    "t5": _T5 | {"model_type": "t5"},
    "flan": _T5 | {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": _T5 | {"model_type": "mt5", "tie_word_embeddings": False},
    "bart": _BART | {"model_type": "bart", "decoder_start_token_id": 2},
    "mbart25": _BART | {"model_type": "mbart", "scale_embedding": True},
    "mbart50": _BART | {"model_type": "mbart", "scale_embedding": True, "decoder_start_token_id": 2},
}


def tokenizer(family, **options):
    words, marks = [f"▁{letter}" for letter in LETTERS], ["<s>", "<pad>", "</s>", "<unk>"]
    if family == "bart":
        tokens = [*marks, "<mask>", "Ġ", *LETTERS, *(f"Ġ{letter}" for letter in LETTERS)]
        vocabulary = {token: id for id, token in enumerate(tokens)}
        return transformers.RobertaTokenizer(vocabulary, [("Ġ", letter) for letter in LETTERS], **options)
    if family.startswith("mbart"):
        kind = transformers.MBartTokenizer if family == "mbart25" else transformers.MBart50Tokenizer
        return kind([(token, -1.0) for token in [*marks, "▁", *words]], **options)
    return transformers.T5Tokenizer([(token, -1.0) for token in [*marks[1:], "▁", *words]], extra_ids=0, **options)


def languages(family):
    return {"src_lang": "en_XX", "tgt_lang": "ro_RO"} if family.startswith("mbart") else {}


def write_model(folder, family, **changes):
    words = tokenizer(family)
    words.save_pretrained(folder)
    settings = FAMILIES[family] | {"vocab_size": len(words)} | changes
    (folder / "config.json").write_text(json.dumps(settings))
    model, weights = EncoderDecoder(EncoderDecoder.read_spec(settings)), {}
    for path, leaf in flatten_dict(model.shapes, sep=".").items():
        shape, layers = (leaf.shape[1:], leaf.shape[0]) if ".layers." in path else (leaf.shape, 1)
        for name in (model.naming.of(at_layer(path, layer)) for layer in range(layers)):
            # RandomState's stream is frozen, so recorded results stay valid.
            rng = np.random.RandomState(zlib.crc32(name.encode()))
            weights[name] = np.float32(rng.normal(name.endswith(".weight") and len(shape) == 1, 0.25, shape))
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def text(rng, longest):
    return " ".join(rng.choices(LETTERS, k=rng.randint(1, longest)))


def pairs(count, seed=0):
    """Sources of up to 13 words, with targets of up to 9."""
    rng = random.Random(seed)
    return [{"source": text(rng, 13), "target": text(rng, 9)} for _ in range(count)]


def settings(folder, model, family="t5"):
    """A small run on one device, without dropout."""
    return {
        "output_dir": str(folder / "run"),
        "model": {"name": str(model)},
        "objective": {"name": "seq2seq", "disable_dropout": True},
        "data": {"max_source_length": 16, "max_target_length": 12, "shuffle": False, **languages(family)},
        "optimizer": {"learning_rate": 1e-3},
        "train": {"steps": 3, "batch_size": 4},
        "mesh": {"fsdp": 1},
    }

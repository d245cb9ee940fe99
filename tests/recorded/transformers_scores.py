"""Records `scores.json` from transformers: `python -m tests.recorded.transformers_scores`, with the parity extra."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tests import tiny, tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.models import families, loading
from tests.parity import test_families, test_seq2seq, test_vision, test_xlnet
from tests.recorded.scores import PATH


def decoder_score(folder):
    """The log-probability of `TOKENS`."""
    return test_families.their_logps(test_families.load_theirs(folder), loading.TOKENS).sum()


def seq2seq_loss(folder, family):
    """The mean loss of three pairs."""
    folder = tiny_seq2seq.write_model(folder, family)
    batch = test_seq2seq.peer_batch(folder, tiny_seq2seq.pairs(3), **tiny_seq2seq.languages(family))
    return test_seq2seq.peer(folder)(**batch).loss


def vision_score(folder, family):
    """The log-probability of the chosen answer to a prompt with two images."""
    model, processor = test_vision.load_theirs(tiny_vision.write_model(folder, family))
    pair = tiny_vision.pair([tiny_vision.noise(40, 28), tiny_vision.noise(9, 60)])
    prompt, _ = test_vision.their_logits(model, processor, pair)
    text = "<turn>user\n<image><image>what?</s><turn>assistant\nyes</s>"
    inputs = processor(text=[text], images=[pair["images"]], return_tensors="pt")
    logps = model(**inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logps.gather(1, inputs["input_ids"][0, len(prompt) :, None]).sum()


def xlnet_loss(folder, name):
    """The mean loss of a batch with a full memory."""
    folder = tiny_xlnet.write_model(folder, **tiny_xlnet.VARIATIONS[name])
    model = test_xlnet.their_model(folder, bi_data=True, mem_len=tiny_xlnet.MEMORY, reuse_len=tiny_xlnet.REUSE)
    return test_xlnet.their_output(model, tiny_xlnet.inputs()).loss


RECORDERS = {
    "llama_variations": (
        loading.VARIATIONS,
        lambda folder, name: decoder_score(tiny.write_model(folder, **loading.VARIATIONS[name])),
    ),
    "decoder_families": (families.FAMILIES, lambda folder, name: decoder_score(families.write_family(folder, name))),
    "seq2seq": (["t5", "flan", "bart", "mbart25"], seq2seq_loss),
    "vision": (["idefics3", "llava", "llava_next"], vision_score),
    "xlnet": (tiny_xlnet.VARIATIONS, xlnet_loss),
}


def scores_of(group):
    names, score = RECORDERS[group]
    with TemporaryDirectory() as folder, torch.no_grad():
        return {name: round(float(score(Path(folder, name), name)), 6) for name in names}


if __name__ == "__main__":
    PATH.write_text(json.dumps({group: scores_of(group) for group in RECORDERS}, indent=2) + "\n")

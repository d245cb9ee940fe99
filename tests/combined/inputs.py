"""The models, records, rewards and tools that a draw trains with."""

import json
from pathlib import Path

import safetensors.numpy

from tests import tiny, tiny_reward, tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.combined.draws import DECODERS, JUDGE, OTHER, SEQ2SEQ, VISION, WRAPPED
from tests.models.families import write_random
from tests.objectives.grpo.turns import scripted, seeing
from tests.objectives.grpo.turns.test_training import ANY_TEXT_CALLS, STOPS
from tests.parity.checkpoints.random_models import build
from tests.parity.checkpoints.test_multimodal import WRAPPERS

START = "start"
RECORDS = 10


def write_models(draw):
    """Writes those that the draw names to the working directory."""
    write_model(Path(START), draw.family, has_tools=bool(draw.tool_result))
    if OTHER in draw.objective.values():
        weights = tiny.read_weights(write_model(Path(OTHER), draw.other_family))
        # A family's random weights are always the same, and a student learns nothing from its twin.
        scaled = {name: (0.9 * x.ravel()).reshape(x.shape) for name, x in weights.items()}
        safetensors.numpy.save_file(scaled, Path(OTHER, "model.safetensors"), {"format": "pt"})
    if JUDGE in draw.objective.values():
        tiny_reward.write_model(Path(JUDGE))


def write_model(folder, family, has_tools=False):
    """With tools, whatever the model writes is a call of `say`."""
    if family in VISION:
        plain = tiny_vision.write_newer_model if family in tiny_vision.NEWER_FAMILIES else tiny_vision.write_model
        return (seeing.write_model if has_tools else plain)(folder, family)
    if family in DECODERS:
        # Qwen's tokenizers would add an unknown token, which a teacher of another family lacks.
        _set_in_tokenizer(write_random(folder, family), unk_token="<pad>")
    elif family in WRAPPED:
        build(folder, WRAPPERS[family][0] | {"model_type": family}, base={})
    elif family in SEQ2SEQ:
        tiny_seq2seq.write_model(folder, family)
    else:
        tiny_xlnet.write_model(folder, dropout=0.1)
    if has_tools:
        _set_in_tokenizer(folder, chat_template=scripted.HERMES, response_template=ANY_TEXT_CALLS)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return folder


def _set_in_tokenizer(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def records(draw):
    """They have uneven lengths, and up to two images."""
    if draw.name == "plm":
        return tiny_xlnet.lines(24)
    if draw.name == "seq2seq":
        return tiny_seq2seq.pairs(RECORDS)
    if draw.family in SEQ2SEQ:
        both = zip(tiny_seq2seq.pairs(RECORDS), tiny_seq2seq.pairs(RECORDS, seed=1), strict=True)
        return [{"prompt": x["source"], "chosen": x["target"], "rejected": y["target"]} for x, y in both]
    images = [pair["images"] if draw.has_images else [] for pair in tiny_vision.mixed_pairs()]
    pairs = [tiny_vision.pair(images[n % len(images)], *x.values()) for n, x in enumerate(tiny.text_pairs(RECORDS))]
    if draw.name in ("dpo", "kto", "reward"):
        return pairs
    return [{"images": x["images"], "prompt": x["prompt"], "completion": x["chosen"]} for x in pairs]


def checksum(completion_ids, **_):
    """A reward that differs within nearly every group."""
    return [sum(ids) % 7 for ids in completion_ids]


def arguments(draw):
    """The keywords of `jaxrl.train`."""
    given = {"train_data": records(draw)}
    if draw.name == "grpo" and "rewards" not in draw.objective:
        given["reward_funcs"] = checksum
    if draw.tool_result == "text":
        given["tools"] = [seeing.returning(len)]
    if draw.tool_result == "image":
        given["tools"] = [seeing.returning(lambda text: [tiny_vision.noise(20 + len(text), 16), "seen"])]
    return given

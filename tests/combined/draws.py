"""A combination of features that follows from a seed, and the manual's reasons to refuse it."""

import random
from dataclasses import dataclass

from tests import tiny_seq2seq, tiny_vision
from tests.models import families

DECODERS = [*families.FAMILIES, *families.NEWER_FAMILIES]
WRAPPED = ["mistral3", "gemma4_unified"]
"""Multimodal checkpoints that take text only."""
VISION = ["idefics3", "llava", "llava_next", *tiny_vision.NEWER_FAMILIES]
SEQ2SEQ = list(tiny_seq2seq.FAMILIES)
CAUSAL = [*DECODERS, *WRAPPED, *VISION]
EXPERTS = {"mixtral": 4, "qwen3_5_moe_text": 4, "gemma4_text/experts": 4, "gpt_oss": 4}
EXPERTS |= {"granitemoe": 8, "qwen3_moe": 8, "qwen3_vl_moe": 8}

OTHER, JUDGE = "other", "./judge"
"""The folders of a teacher or a reference, and of a reward model."""
VARIANTS = {
    "sft": [{}],
    "dpo": [
        {},
        {"layout": "concatenated"},
        {"loss_type": "simpo"},
        {"loss_type": "orpo", "layout": "concatenated"},
        {"loss_type": ["cpo", "aot"]},
        {"precompute_ref_log_probs": True},
        {"ref_model": OTHER},
    ],
    "kto": [{}, {"ref_model": OTHER}, {"loss_type": "apo_zero_unpaired", "precompute_ref_log_probs": True}],
    "reward": [{}, {"center_rewards_coefficient": 0.01}],
    "grpo": [{}, {"beta": 0.1}, {"rewards": JUDGE}, {"num_iterations": 2}],
    "distill": [{"teacher": OTHER}, {"teacher": OTHER, "on_policy": False, "beta": 0.5}],
    "seq2seq": [{}, {"label_smoothing": 0.1}],
    "plm": [{}, {"bi_data": False, "mem_len": 0}],
}
SHARES = {"sft": 3, "dpo": 6, "kto": 2, "reward": 2, "grpo": 5, "distill": 3, "seq2seq": 2, "plm": 1}
SUITED = dict.fromkeys(VARIANTS, CAUSAL) | {"dpo": CAUSAL + SEQ2SEQ, "seq2seq": SEQ2SEQ, "plm": ["xlnet"]}

MISTAKE = 0.025
"""The chance of each feature where it does not belong."""
TOO_NARROW = 4


@dataclass(frozen=True)
class Draw:
    seed: int
    family: str
    other_family: str
    """That of the model in `OTHER`."""
    has_images: bool
    tool_result: str | None
    """What the tool returns, if there is one: text or an image."""
    has_two_widths: bool
    # The config's sections.
    model: dict
    objective: dict
    data: dict
    train: dict
    mesh: dict

    @property
    def name(self):
        return self.objective["name"]

    @property
    def sees_images(self):
        return self.has_images or self.tool_result == "image"

    def refusals(self):
        """A pattern for the message of each mistake. With none, the run must train."""
        lora, experts = self.model.get("lora", {}), EXPERTS.get(self.family, 1)
        has_fixed_rows = self.family not in CAUSAL or self.objective.get("layout") == "concatenated"
        mistakes = {
            "objective.name is .* cannot train": self.family not in SUITED[self.name],
            "objective.layout": self.family in SEQ2SEQ and "layout" in self.objective,
            "reads text only|has no vision tower": self.sees_images and self.family not in VISION,
            "tools has no effect": self.tool_result and self.name != "grpo",
            "target_parameters": "target_parameters" in lora and self.family not in EXPERTS,
            "trainable_token_indices": "trainable_token_indices" in lora and self.family not in CAUSAL,
            "mesh.expert": experts % self.mesh["expert"],
            "Leave data.row_length out|data.row_length has no effect": "row_length" in self.data and has_fixed_rows,
            f"data.row_length is {TOO_NARROW}": self.data.get("row_length") == TOO_NARROW,
        }
        return [pattern for pattern, is_made in mistakes.items() if is_made]


def draw(seed):
    rng = random.Random(seed)

    def chance(share, suits=True):
        return rng.random() < (share if suits else MISTAKE)

    (name,) = rng.choices(list(SHARES), SHARES.values())
    objective = {"name": name, **rng.choice(VARIANTS[name])}
    # Towers and experts meet the most other features, so they get more than an even share.
    favoured = [family for family in SUITED[name] if family in VISION or family in EXPERTS]
    family = rng.choice([*CAUSAL, *SEQ2SEQ, "xlnet"] if chance(MISTAKE) else SUITED[name] + favoured)
    other_family = rng.choice(DECODERS) if family in DECODERS else family

    has_images = family in CAUSAL and chance(0.8, family in VISION)
    tool_result = None
    if family in CAUSAL and chance(0.5, name == "grpo"):
        tool_result = "image" if family in VISION and name == "grpo" and chance(0.6) else "text"
    sees_images = has_images or tool_result == "image"

    model = {"dtype": rng.choice(["float32", "bfloat16"])}
    if sees_images and chance(0.5):
        model["freeze_vision"] = True
    if chance(0.45):
        model["lora"] = {"rank": 2, "alpha": 4}
        if chance(0.6, family in EXPERTS):
            model["lora"]["target_parameters"] = ["gate_up_proj", "down_proj"]
        if chance(0.2, family in CAUSAL):
            model["lora"]["trainable_token_indices"] = [2, 3]

    # The tools' schemas and an image of Gemma 4's take about 70 tokens each.
    length = 64 + 160 * has_images + 96 * bool(tool_result)
    if name == "grpo" or objective.get("on_policy", name == "distill"):
        objective["max_completion_length"] = {None: 6, "text": 64, "image": 128}[tool_result]
        length += objective["max_completion_length"]
    if name == "grpo":
        objective["num_generations"] = 3
        objective |= {"max_tool_calling_iterations": 2} if tool_result else {}
        objective |= {"max_tool_image_length": 72} if tool_result == "image" else {}

    has_two_widths, is_packed = chance(0.2), family in CAUSAL and "layout" not in objective
    if family in SEQ2SEQ:
        data = {"max_source_length": 16, "max_target_length": 12, **tiny_seq2seq.languages(family)}
        data |= {"length_buckets": [10]} if has_two_widths else {}
    else:
        data = {"max_length": 24 if family == "xlnet" else length}
    if chance(0.4, is_packed):
        data["row_length"] = TOO_NARROW if chance(3 * MISTAKE) else length + 24
    if is_packed and name != "grpo" and chance(0.15):
        data["packing"] = False

    train = {"batch_size": rng.choice([4, 6]), "remat": "full" if chance(0.3) else "auto"}
    axes = ["data", "fsdp", "tensor"] + (["expert"] * 2 if chance(1, family in EXPERTS) else [])
    doubled = rng.choices(axes, k=rng.randint(0, 3))
    mesh = {axis: 2 ** doubled.count(axis) for axis in ("data", "fsdp", "expert", "tensor")}
    sections = model, objective, data, train, mesh
    return Draw(seed, family, other_family, has_images, tool_result, has_two_widths, *sections)

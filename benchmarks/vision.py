"""DPO and GRPO steps of SmolVLM-256M against TRL, with the same weights trained on both sides."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from PIL import Image

from benchmarks.grpo import GROUP, by_place
from benchmarks.harness import Case, Options, Rows, Timing, exact_text
from benchmarks.trainers import on_torch, time_jaxrl, time_trl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE, ANSWER = (459, 200), 16
# TRL encodes an image for every answer. With the default of 9 tiles it needs more memory than a small machine has.
TILINGS = {"DPO": {"size": {"longest_edge": 1024}}, "GRPO": {"do_image_splitting": False}}
WORK = {"DPO": "a pair with an image of 3 tiles", "GRPO": f"an image of 1 tile with {GROUP} completions of {ANSWER}"}


def time_peer(kind: str, model: str, frozen: bool, settings: dict[str, Any], rows: Rows, **more: Any) -> Timing:
    import transformers

    def prepare(trainer: Any) -> None:
        for network in (trainer.model, getattr(trainer, "ref_model", None)):
            if network and frozen:
                network.model.vision_model.requires_grad_(False)

    processor = transformers.AutoProcessor.from_pretrained(model, **TILINGS[kind], padding_side="left")
    return time_trl(kind, model, settings, rows, prepare, processing_class=processor, **more)


def cases(options: Options) -> Iterator[Case]:
    rng, steps = random.Random(0), options.steps

    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": exact_text(ANSWER, rng)}]

    prompts = [{"images": [Image.effect_noise(SIZE, 60).convert("RGB")], "prompt": turn("user")} for _ in range(steps)]
    pairs = [row | {"chosen": turn("assistant"), "rejected": turn("assistant")} for row in prompts]
    group = {"num_generations": GROUP, "max_completion_length": ANSWER}
    for kind, rows, objective, theirs, more in [
        ("DPO", pairs, {}, {"per_device_train_batch_size": 1, "max_length": None}, {}),
        ("GRPO", prompts, group, {"per_device_train_batch_size": GROUP, **group}, {"reward_funcs": by_place}),
    ]:
        for tower in ("frozen", "trained"):
            ours = {
                "model": {"name": MODEL, "freeze_vision": tower == "frozen"},
                "objective": {"name": kind.lower(), **objective},
                "data": {"processor_kwargs": TILINGS[kind]},
                "train": {"steps": steps, "batch_size": 1},
            }
            peer = partial(time_peer, kind, MODEL, tower == "frozen", theirs | {"max_steps": steps}, rows, **more)
            yield Case(
                f"vision-{kind.lower()}-{tower}",
                f"SmolVLM-256M with the tower {tower}: {kind}, {WORK[kind]}",
                partial(time_jaxrl, ours, rows, **more),
                on_torch("TRL", peer, options),
            )

"""DPO and GRPO steps of SmolVLM-256M and a random Qwen3-VL against TRL, with the same weights trained by both."""

import random
import re
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

from PIL import Image

from benchmarks.grpo import GROUP, by_place
from benchmarks.harness import Case, Options, Rows, Timing, exact_text
from benchmarks.random_models import qwen3_vl, random_model
from benchmarks.trainers import on_torch, time_jaxrl, time_trl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE, ANSWER = (459, 200), 16
# TRL encodes an image for every answer. With the default of 9 tiles it needs more memory than a small machine has.
TILINGS = {"DPO": {"size": {"longest_edge": 1024}}, "GRPO": {"do_image_splitting": False}}
WORK = {"DPO": "a pair with an image of 3 tiles", "GRPO": f"an image of 1 tile with {GROUP} completions of {ANSWER}"}


def freeze(frozen: bool, trainer: Any) -> None:
    """Freezes what `model.freeze_vision` does, which leaves Qwen's mergers to be trained."""
    for network in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        for name, weight in network.named_parameters():
            if frozen and re.match(r"model\.(vision_model|visual)\.", name) and "merger" not in name:
                weight.requires_grad_(False)


def time_peer(kind: str, model: str, frozen: bool, settings: dict[str, Any], rows: Rows, **more: Any) -> Timing:
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model, **TILINGS[kind], padding_side="left")
    return time_trl(kind, model, settings, rows, partial(freeze, frozen), processing_class=processor, **more)


def time_qwen(tokenizer: str, frozen: bool, config: dict[str, Any], rows: Rows, **more: Any) -> Timing:
    model = {"name": random_model(qwen3_vl, tokenizer), "freeze_vision": frozen}
    return time_jaxrl(config | {"model": model}, rows, **more)


def time_qwen_peer(
    tokenizer: str, kind: str, frozen: bool, settings: dict[str, Any], rows: Rows, **more: Any
) -> Timing:
    import transformers

    class WithoutVideo(transformers.Qwen3VLProcessor):
        """Its processor for video needs torchvision."""

        def check_argument_for_proper_class(self, *_: Any) -> None:
            pass

    folder = random_model(qwen3_vl, tokenizer)
    images = transformers.AutoImageProcessor.from_pretrained(folder)
    text = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    processor = WithoutVideo(images, text, SimpleNamespace(model_input_names=[]), chat_template=text.chat_template)
    return time_trl(kind, folder, settings, rows, partial(freeze, frozen), processing_class=processor, **more)


def cases(options: Options) -> Iterator[Case]:
    yield from smolvlm_cases(options)
    yield from qwen_cases(options)


def qwen_cases(options: Options) -> Iterator[Case]:
    """Each step has one photograph at its own resolution."""
    paths = sorted(options.data.glob("photos/*")) if options.data else []
    photos = [Image.open(path).convert("RGB") for path in islice(cycle(paths), options.steps)]
    for kind, rows, objective, theirs, more in workloads(photos):
        ours = {"objective": {"name": kind.lower(), **objective}, "train": {"steps": options.steps, "batch_size": 1}}
        settings = theirs | {"max_steps": options.steps}
        for tower in ("frozen", "trained"):
            peer = partial(time_qwen_peer, options.model, kind, tower == "frozen", settings, rows, **more)
            yield Case(
                f"qwen-vl-{kind.lower()}-{tower}",
                f"A random Qwen3-VL of 255M with the tower {tower}: {kind}, a photograph and answers of {ANSWER}",
                partial(time_qwen, options.model, tower == "frozen", ours, rows, **more),
                on_torch(f"TRL's `{kind}Trainer`", peer, options),
                skip="" if paths else "give --data DIR, where DIR/photos/ has photographs.",
            )


def workloads(images: list[Image.Image]) -> list[tuple[str, Rows, dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """For DPO and GRPO: a record for each image, our objective's keys, TRL's, and what both trainers are given."""
    rng = random.Random(0)

    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": exact_text(ANSWER, rng)}]

    prompts = [{"images": [image], "prompt": turn("user")} for image in images]
    pairs = [row | {"chosen": turn("assistant"), "rejected": turn("assistant")} for row in prompts]
    group = {"num_generations": GROUP, "max_completion_length": ANSWER}
    return [
        ("DPO", pairs, {}, {"per_device_train_batch_size": 1, "max_length": None}, {}),
        ("GRPO", prompts, group, {"per_device_train_batch_size": GROUP, **group}, {"reward_funcs": by_place}),
    ]


def smolvlm_cases(options: Options) -> Iterator[Case]:
    steps = options.steps
    for kind, rows, objective, theirs, more in workloads([Image.effect_noise(SIZE, 60).convert("RGB")] * steps):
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
                on_torch(f"TRL's `{kind}Trainer`", peer, options),
            )

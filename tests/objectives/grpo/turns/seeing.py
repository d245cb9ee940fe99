"""Tiny vision-language models whose own samples call a tool that returns images."""

import json

import jax
import numpy as np
from transformers import AutoTokenizer

from jaxrl.objectives.grpo.turns.episodes import Episodes
from jaxrl.objectives.sampling.sampler import GroupSampler
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job
from tests import tiny, tiny_vision
from tests.objectives.grpo.turns.test_training import ANY_TEXT_CALLS, STOPS

_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
_CALLS = "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>"


def write_model(folder, family, template=str):
    """With a chat template for tools, under which whatever the model writes is a call of `say`."""
    write = tiny_vision.write_newer_model if family in tiny_vision.NEWER_FAMILIES else tiny_vision.write_model
    write(folder, family)
    own = AutoTokenizer.from_pretrained(folder).chat_template or tiny_vision.TEMPLATE
    (folder / "chat_template.json").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(template(_TOOLS + own.replace("</s>", _CALLS)))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": ANY_TEXT_CALLS}))
    return folder


def config_of(folder, *overrides):
    objective = {"name": "grpo", "num_generations": 2, "max_completion_length": 256, "max_tool_calling_iterations": 2}
    settings = {"output_dir": folder.parent / "run", "model": {"name": folder}, "mesh": {"fsdp": 1}}
    settings |= {"objective": objective | {"max_tool_image_length": 72}, "data": {"max_prompt_length": 128}}
    return load_config(settings | {"train": {"batch_size": 2}}, overrides)


def returning(result):
    """A tool whose result is `result(text)`."""

    def say(text: str):
        """Hears.

        Args:
            text: Any.
        """
        return result(text)

    return say


def job_of(config, result):
    return Job(config, jax.devices(), lambda completions, **_: [0.0] * len(completions), tools=[returning(result)])


def episodes_of(job, examples, group, warn=lambda _: None):
    rows = job.objective.format
    return Episodes(job.config.objective, rows.toolbox, rows.encoder, examples, group, range(len(examples)), warn)


def sampler_of(job, rows):
    """A function that draws a group for each of `rows`, and gives the episodes with it."""
    dataset, config = job.read("train", train_data=rows)["train"], job.config.objective
    params = job.load_starting_weights(job.model.abstract_params(job.mesh))
    sampler = GroupSampler(config, config.training_draw, job.objective.format, job.mesh, [dataset])

    def draw():
        episodes = episodes_of(job, dataset.examples[:], config.num_generations)
        return sampler.draw(params, dataset.examples[:], 0, training=True, turns=episodes), episodes

    return draw, dataset, params


def after_an_image(drawn):
    """Which tokens were sampled after one."""
    return drawn.sampled & (np.cumsum(drawn.tokens == tiny_vision.IMAGE, axis=-1) > 0)


ROWS = [{"prompt": [tiny.user("this?")], "images": [tiny_vision.noise(40, 28)]}, {"prompt": [tiny.user("none?")]}]

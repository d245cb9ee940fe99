"""Generating text in the middle of a run, for callbacks and for `train.sample_prompts`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxrl.data.records.record import Content
from jaxrl.errors import UserError
from jaxrl.inference.generation import check_answerable, generate
from jaxrl.inference.loaded import LoadedModel, ModelHandle
from jaxrl.models.base import Params
from jaxrl.training.job import Job


class Answerer:
    def __init__(self, job: Job) -> None:
        """Refuses sample prompts that the model could not answer."""
        self._handle = ModelHandle(job.pretrained, job.model, job.mesh)
        data, self._settings = job.config.data, job.config.train
        self._options = {
            key: getattr(data, key) for key in data.changed("chat_template_kwargs", "src_lang", "tgt_lang")
        }
        self._prompts: list[Content] = [
            data.prefix + prompt if isinstance(prompt, str) else list(prompt)
            for prompt in self._settings.sample_prompts
        ]
        if self._prompts:
            try:
                check_answerable(self._handle, self._prompts, self._settings.sample_max_new_tokens, **self._options)
            except UserError as error:
                raise UserError(f"train.sample_prompts: {error}") from error

    def generator(self, params: Params) -> Callable[..., list[str]]:
        """`generate` with these weights, and the run's own options for prompts."""
        return partial(generate, LoadedModel(self._handle, params), **self._options)

    def answer_samples(self, params: Params) -> list[dict[str, Any]]:
        """Each sample prompt with its answer. Every host calls this."""
        answers = self.generator(params)(self._prompts, max_new_tokens=self._settings.sample_max_new_tokens)
        pairs = zip(self._settings.sample_prompts, answers, strict=True)
        return [{"prompt": _without_image_data(prompt), "answer": answer} for prompt, answer in pairs]


def _without_image_data(value: Any) -> Any:
    """`value` with no more than the start of each URL that holds an image, which every evaluation would log again."""
    if isinstance(value, dict):
        return {key: _without_image_data(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_image_data(each) for each in value]
    return f"{value:.40}..." if isinstance(value, str) and re.match(r"data:\S*;base64,", value) else value

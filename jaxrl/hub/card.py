"""An export's model card, and telling one that jaxrl wrote from one that a person has written or edited."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from jaxrl import __version__
from jaxrl.models.base import Model, Spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.seq2seq.model import EncoderDecoder
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.models.xlnet.model import PermutationModel
from jaxrl.wording import plain

_SEAL = "<!-- jaxrl replaces this card only while it is unedited, which it tells from this hash: {} -->\n"


@dataclass(frozen=True)
class Training:
    """What a card says about the run that made the weights."""

    method: str
    title: str
    """The method, as a sentence names it."""
    step: int
    settings: Mapping[str, Any]
    metrics: Mapping[str, float | None]
    datasets: tuple[str, ...] = ()
    """The hub ids of the training data."""
    forked_at: int | None = None
    best_by: str | None = None
    """The metric by which this step is the run's best."""


@dataclass(frozen=True)
class Card:
    """What a card says. It is published as it is given, so it must hold no path."""

    base: str | None = None
    """The starting model's hub id, if it has one."""
    revision: str | None = None
    from_scratch: bool = False
    training: Training | None = None
    repo: str | None = None
    """Where on the hub the export goes."""
    needs_jaxrl: bool = False
    """Whether it is a reward model of a family for which transformers has no classifier."""

    @property
    def summary(self) -> str:
        """A line for a commit's message."""
        step = f" of {self.training.title} step {self.training.step}" if self.training else ""
        return f"Upload the weights{step} with jaxrl"

    def render(self, model: Model[Spec], *, is_adapter: bool) -> bytes:
        """The contents of `README.md`."""
        blocks = [f"---\n{self._metadata(model, is_adapter).to_yaml()}\n---", *self._sections(model, is_adapter)]
        return _sealed(plain("\n\n".join(blocks) + "\n\n").encode())

    def _metadata(self, model: Model[Spec], is_adapter: bool) -> ModelCardData:
        tags = ["jaxrl"]
        if self.training:
            tags.append(self.training.method)
        if model.lora:
            tags.append("lora")
        return ModelCardData(
            base_model=None if self.from_scratch else self.base,
            datasets=list(self.training.datasets) if self.training and self.training.datasets else None,
            library_name="peft" if is_adapter else "transformers",
            pipeline_tag=_pipeline(model),
            tags=tags,
        )

    def _sections(self, model: Model[Spec], is_adapter: bool) -> Iterator[str]:
        kind = "LoRA adapter" if is_adapter else "Model"
        yield f"# {kind} trained with {self.training.title}" if self.training else f"# {kind}"
        yield "\n".join(f"- {fact}" for fact in self._facts(model, is_adapter))
        yield "## How to load it"
        if self.needs_jaxrl:
            yield "transformers has no sequence classifier for this architecture. jaxrl takes it as a reward model:"
            yield _fenced("sh", f"jaxrl generate MODEL PROMPT --best-of 8 --reward {self.repo or '.'}")
        else:
            yield _fenced("python", "\n".join(self._loading(model, is_adapter)))
        if not self.training:
            return
        if metrics := self.training.metrics:
            yield f"## Metrics at step {self.training.step}"
            rows = [f"| {_code(name)} | {_number(value)} |" for name, value in metrics.items()]
            yield "\n".join(["| metric | value |", "| --- | --- |", *rows])
        yield "## Settings"
        settings = yaml.safe_dump(dict(self.training.settings), sort_keys=False, allow_unicode=True, width=sys.maxsize)
        yield _fenced("yaml", settings.rstrip("\n"))

    def _facts(self, model: Model[Spec], is_adapter: bool) -> Iterator[str]:
        base = _code(self.base) if self.base else "a model in a folder, which is not named here"
        if self.base and self.revision:
            base += f", at revision {_code(self.revision)}"
        if self.from_scratch:
            yield f"Base model: none. The weights started at random, in the architecture of {base}."
        else:
            yield f"Base model: {base}."
        if training := self.training:
            yield f"Method: {training.title}, up to step {training.step}."
            if training.forked_at is not None:
                yield f"The run went on from step {training.forked_at} of another, whose settings may have differed."
            if training.best_by:
                yield f"This step was the run's best by {_code(training.best_by)}."
        if model.lora:
            merged = "" if is_adapter else ", merged into the weights"
            yield f"LoRA: rank {model.lora.rank} and alpha {model.lora.alpha:g}{merged}."
        yield f"Written by jaxrl {__version__}."

    def _loading(self, model: Model[Spec], is_adapter: bool) -> Iterator[str]:
        """The lines of a program that loads the export."""
        auto = _auto_class(model)
        reader = "Processor" if isinstance(model, VisionLanguageModel) else "Tokenizer"
        if is_adapter:
            yield "from peft import PeftModel"
        yield f"from transformers import {auto}, Auto{reader}\n"
        yield f"name = {json.dumps(self.repo)}" if self.repo else 'name = "."  # this folder, or its id on the hub'
        if not is_adapter:
            yield f"{reader.lower()} = Auto{reader}.from_pretrained(name)"
            yield f"model = {auto}.from_pretrained(name)"
            return
        labels = ", num_labels=1" if model.is_reward_model else ""
        if self.base:
            revision = f", revision={json.dumps(self.revision)}" if self.revision else ""
            yield f"base = {auto}.from_pretrained({json.dumps(self.base)}{revision}{labels})"
        else:
            yield f'base = {auto}.from_pretrained("BASE"{labels})  # your copy of the base model'
        if model.lora and model.lora.token_rows:
            yield f"base.resize_token_embeddings({model.spec.vocabulary})"
        # An adapter has no `config.json`, by which transformers chooses a tokenizer whose files name no class.
        config = ", config=base.config" if reader == "Tokenizer" else ""
        yield f"{reader.lower()} = Auto{reader}.from_pretrained(name{config})"
        if model.is_reward_model:
            tokenizer = "tokenizer" if reader == "Tokenizer" else "processor.tokenizer"
            yield f"base.config.get_text_config().pad_token_id = {tokenizer}.pad_token_id"
        yield "model = PeftModel.from_pretrained(base, name)"


def is_unedited(card: bytes) -> bool:
    """Whether these are the bytes of a card as jaxrl wrote it."""
    return card == _sealed(b"".join(card.splitlines(keepends=True)[:-1]))


def _sealed(text: bytes) -> bytes:
    return text + _SEAL.format(hashlib.sha256(text).hexdigest()[:16]).encode()


def _auto_class(model: Model[Spec]) -> str:
    if model.is_reward_model:
        return "AutoModelForSequenceClassification"
    # Tuned on text too: the causal class of such a checkpoint, if it has one, names its layers otherwise.
    if isinstance(model, LanguageModel) and model.spec.is_in_multimodal_model:
        return "AutoModelForImageTextToText"
    # XLNet's language-model head is among transformers' causal ones.
    return "AutoModelForSeq2SeqLM" if isinstance(model, EncoderDecoder) else "AutoModelForCausalLM"


def _pipeline(model: Model[Spec]) -> str | None:
    if model.is_reward_model:
        return "text-classification"
    if isinstance(model, VisionLanguageModel):
        return "image-text-to-text"
    # These may translate, summarise or be tuned for any other task.
    return None if isinstance(model, EncoderDecoder | PermutationModel) else "text-generation"


def _number(value: float | None) -> str:
    if value is None:
        return "not finite"
    return str(value) if isinstance(value, int) else f"{value:.5g}"


def _code(text: str) -> str:
    """A code span. What could end it, its line or its table cell is spelt out."""
    return "`" + (re.sub(r"[`|\n]", lambda match: f"\\x{ord(match[0]):02x}", text) or " ") + "`"


def _fenced(language: str, text: str) -> str:
    """A code block, with a fence that is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

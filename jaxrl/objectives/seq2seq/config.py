"""The `objective` section for sequence-to-sequence training."""

from typing import Literal, Self

from pydantic import Field, model_validator

from jaxrl.inference.search.config import GenerationConfig
from jaxrl.objectives.config import ObjectiveConfig


class Seq2SeqConfig(ObjectiveConfig):
    name: Literal["seq2seq"]
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each label that is spread evenly over the vocabulary."""
    disable_dropout: bool = False
    """Whether to train without the dropout that the model's `config.json` asks for."""
    predict_with_generate: bool = True
    """Whether an evaluation also generates, for BLEU, ROUGE and `predictions.jsonl`."""
    generation_config: GenerationConfig = GenerationConfig()
    """Changes to the model's own generation config, such as `{num_beams: 4}`. See seq2seq.md."""

    default_learning_rate = 5e-5
    long_name = "seq2seq"
    metric_keys = ("generation_config",)
    free_on_resume = ("predict_with_generate", *(f"generation_config.{key}" for key in GenerationConfig.model_fields))

    @model_validator(mode="after")
    def _generation_is_on(self) -> Self:
        self.refuse_unread({"generation_config": self.predict_with_generate}, "predict_with_generate=false")
        return self

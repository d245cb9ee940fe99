"""The `model` section of a config."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from jaxrl.settings import Section, listed


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of each layer's update."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by `alpha / rank`."""
    use_rslora: bool = False
    """Whether it is scaled by `alpha / sqrt(rank)` instead."""
    target_modules: Annotated[tuple[str, ...] | None, BeforeValidator(listed)] = Field(None, min_length=1)
    """The layers to adapt, such as `[q_proj, v_proj]`; by default every linear layer but the output head."""
    target_parameters: Annotated[tuple[str, ...] | None, BeforeValidator(listed)] = Field(None, min_length=1)
    """The experts' weights to adapt too, such as `[gate_up_proj, down_proj]`; by default none."""
    trainable_token_indices: Annotated[tuple[NonNegativeInt, ...] | None, BeforeValidator(listed)] = Field(
        None, min_length=1
    )
    """The ids of tokens whose rows in a decoder's embedding and output head are trained too. New tokens' always are."""

    @field_validator("target_modules", "target_parameters")
    @classmethod
    def _refuse_numbered_layers(cls, targets: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if numbered := [target for target in targets or () if re.search(r"(^|\.)(layers?|block)\.\d", target)]:
            raise ValueError(f"all layers are adapted alike, so {numbered[0]} cannot name one. Give its last part.")
        return targets

    @field_validator("target_modules")
    @classmethod
    def _read_all_linear(cls, targets: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if targets == ("all-linear",) else targets


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A hub id, or a folder (local or `gs://`) with `config.json`, safetensors and a tokenizer."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in: `auto` is float32 on CPU and bfloat16 elsewhere. Trained weights stay float32."""
    chat_template_path: str | None = None
    """A Jinja file that replaces the tokenizer's chat template, in training and in the export."""
    resize_token_embeddings: bool = False
    """Gives a decoder rows for the tokens that its tokenizer has and it lacks. Each starts as the mean row."""
    lora: LoraConfig | None = None
    """Trains a LoRA adapter, and freezes the model's own weights. `{}` takes the defaults."""
    adapter: str | None = Field(None, min_length=1)
    """A PEFT LoRA adapter to train further, by hub id or folder. `name` may be one too, if it names its base."""
    vision: bool | None = None
    """Whether to load the tower of Gemma 3, Gemma 4 or Qwen3.5. By default it is if the data has images."""
    freeze_vision: bool = False
    """Whether a vision-language model's vision tower is left as it is."""
    from_scratch: bool = False
    """Starts from random weights, drawn from `train.seed`. Only `config.json` and the tokenizer are read."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_scratch and (frozen := self.changed("lora", "adapter", "freeze_vision")):
            raise ValueError(f"with from_scratch, {frozen[0]} would freeze random weights. Leave one of them out.")
        if self.freeze_vision and self.vision is False:
            raise ValueError("freeze_vision has no effect with vision=false. Leave one of them out.")
        return self

"""A Hugging Face model: its settings, tokenizer and weights, each read when it is first needed."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from etils import epath

from jaxrl.errors import UserError
from jaxrl.models.adapter import Adapter
from jaxrl.models.base import Model
from jaxrl.models.config import ModelConfig
from jaxrl.models.files import Files
from jaxrl.models.folder import ADAPTER_CONFIG, CONFIG, WEIGHTS, WEIGHTS_INDEX
from jaxrl.models.lora import Lora
from jaxrl.models.naming import Naming
from jaxrl.models.registry import MODELS
from jaxrl.models.spec import implemented
from jaxrl.models.stored import Stored
from jaxrl.models.tokenizer import end_of_turn, load_tokenizer, save_tokenizer
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.models.vision.processor import processor_files
from jaxrl.models.weight_file import WeightFile
from jaxrl.storage import publish_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


class Pretrained:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.files = Files(config.name, "model.name", config.revision)
        self.adapter = Adapter(Files(config.adapter, "model.adapter")) if config.adapter else None
        if not self.adapter and CONFIG not in self.files.names and ADAPTER_CONFIG in self.files.names:
            self.adapter = Adapter(self.files)
            if not (base := self.adapter.settings.get("base_model_name_or_path")):
                raise UserError(f"model.name: {config.name} is an adapter. Set model.adapter to it, and name its base.")
            self.files = Files(base, f"The base model of {config.name}", self.adapter.settings.get("revision"))
        self.name = self.files.name
        self.processor_changes: Mapping[str, Any] = {}
        """To the image processor's settings. An export has them too."""

    @property
    def address(self) -> str:
        """The name, in a form that holds in any working directory."""
        return os.path.abspath(self.files.folder) if self.files.is_local else self.name

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        if (settings := self.files.read_json(CONFIG)) is None:
            is_a_run = "model" in self.files.names
            remedy = f"Name {self.name.rstrip('/')}/model." if is_a_run else "Name a model in the Hugging Face format."
            raise UserError(f"model.name: {self.name} has no config.json. {remedy}")
        return settings

    @cached_property
    def model_class(self) -> type[Model[Any]]:
        return MODELS[implemented("model_type", self.settings.get("model_type"), MODELS)]

    @cached_property
    def spec(self) -> Any:
        return self.model_class.read_spec(self.settings)

    def model(self, platform: str, remat: str = "auto") -> Model[Any]:
        """The model as the config has it run on `platform`: cpu, gpu or tpu."""
        model = self.model_class.for_platform(self.spec, platform, self.config.dtype, remat)
        if self.config.freeze_vision and not self.has_vision:
            raise UserError(f"model.freeze_vision: {self.name} has no vision tower. Leave it out.")
        return replace(model, lora=self._lora(model.naming), frozen_parts=("vision",) * self.config.freeze_vision)

    def _lora(self, naming: Naming) -> Lora | None:
        asked = self.config.lora
        if self.adapter is None:
            return Lora(asked.rank, asked.alpha, asked.use_rslora, asked.target_modules) if asked else None
        lora = self.adapter.lora(naming)
        if asked and (asked.rank, asked.alpha, asked.use_rslora) != (lora.rank, lora.alpha, lora.use_rslora):
            raise UserError(
                f"model.lora differs from the adapter, which has rank {lora.rank} and alpha {lora.alpha}. Leave it out."
            )
        if asked and asked.target_modules:
            raise UserError("model.lora.target_modules has no effect on an adapter that exists. Leave it out.")
        if self.config.freeze_vision and any("vision" in target for target in lora.targets or ()):
            raise UserError(
                "The adapter covers the vision tower, which would then be trained. Leave model.freeze_vision out."
            )
        return lora

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        """The contents of `generation_config.json`, or else what `config.json` says about generating."""
        if settings := self.files.read_json("generation_config.json"):
            return settings
        from transformers import GenerationConfig

        keys = {
            key for key in vars(GenerationConfig()) if key not in _INCIDENTAL and not key.startswith(("_", "output"))
        }
        settings = self.settings.get("text_config", {}) | self.settings
        return {key: value for key, value in settings.items() if key in keys and value is not None}

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """An adapter's own, if it was saved with one."""
        has_its_own = self.adapter and "tokenizer_config.json" in self.adapter.files.names
        files = self.adapter.files if self.adapter and has_its_own else self.files
        return load_tokenizer(files, self.config.chat_template_path, self.has_vision)

    @property
    def has_vision(self) -> bool:
        return issubclass(self.model_class, VisionLanguageModel)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every token that ends a completion."""
        named = self.generation_settings.get("eos_token_id")
        ids = {
            *(named if isinstance(named, list) else [named]),
            self.tokenizer.eos_token_id,
            end_of_turn(self.tokenizer),
        }
        return tuple(sorted(id for id in ids if id is not None))

    @cached_property
    def weight_files(self) -> list[WeightFile]:
        if WEIGHTS in self.files.names:
            return self.files.open([WEIGHTS])
        index = self.files.read_json(WEIGHTS_INDEX)
        if not index or not index.get("weight_map"):
            raise UserError(
                f"model.name: {self.name} has no {WEIGHTS}. Pickled weights are never read: "
                "load the model in transformers and write it again with save_pretrained."
            )
        names = sorted(set(index["weight_map"].values()))
        if missing := [name for name in names if not self.files.has(name)]:
            raise UserError(f"model.name: {self.name} lacks {', '.join(missing)}. Copy or download the model again.")
        return self.files.open(names)

    def open_weights(self, model: Model[Any]) -> Stored:
        return Stored(self.files.cache_if_small(self.weight_files), model.naming.current)

    @property
    def digested_files(self) -> list[WeightFile]:
        """The files whose SHA-256 goes into `digest`."""
        files = [] if self.config.from_scratch else self.weight_files
        return [*files, self.adapter.weight_file] if self.adapter else files

    @cached_property
    def base_digest(self) -> str:
        """Identifies the weights and the architecture, wherever their files lie."""
        files = [] if self.config.from_scratch else [file.sha256 for file in self.weight_files]
        # Not from the spec, whose fields may change from one release to the next.
        settings = {key: value for key, value in self.settings.items() if key not in _INCIDENTAL}
        return hashlib.sha256(json.dumps([settings, files], sort_keys=True).encode()).hexdigest()

    @cached_property
    def digest(self) -> str:
        """Identifies the function that the model computes, with its adapter if it has one."""
        if self.adapter is None:
            return self.base_digest
        scale = self.adapter.lora(self.model_class(self.spec).naming).scale
        return hashlib.sha256(f"{self.base_digest} {self.adapter.weight_file.sha256} {scale}".encode()).hexdigest()

    def save_description(self, folder: epath.Path, dtype: str) -> None:
        """Writes everything but the weights: the config, the generation config and the tokenizer."""
        settings = {key: value for key, value in self.settings.items() if key != "torch_dtype"} | {"dtype": dtype}
        # A new template may end a turn with a token that the old generation config does not stop at.
        stops = {"eos_token_id": list(self.stop_ids)} if self.config.chat_template_path or self.adapter else {}
        files = processor_files(self.files, self.processor_changes) if "vision_config" in settings else {}
        # LLaVA-NeXT's config repeats its processor's grids.
        settings |= {key: x for key, x in self.processor_changes.items() if key == "image_grid_pinpoints"}
        files |= {"generation_config.json": self.generation_settings | stops, "config.json": settings}
        save_tokenizer(self.tokenizer, folder)
        for name, contents in files.items():
            publish_text(folder / name, json.dumps(contents, indent=2) + "\n")

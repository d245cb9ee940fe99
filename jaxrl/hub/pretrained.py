"""A Hugging Face model: its settings, tokenizer and weights, each read when it is first needed."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from etils import epath

from jaxrl.devices.hosts import leader_logger
from jaxrl.errors import UserError
from jaxrl.hub.adapter import Adapter
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.files import Files
from jaxrl.hub.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    as_json,
    replace_description,
)
from jaxrl.hub.lora import needs_tower, new_lora, stored_lora
from jaxrl.hub.processor import processor_files
from jaxrl.hub.tokenizer import load_tokenizer, tokenizer_files, turn_end_ids
from jaxrl.hub.weights.experts import fuse_experts
from jaxrl.hub.weights.new_head import NewHead
from jaxrl.hub.weights.quantised import widened
from jaxrl.hub.weights.stored import Stored
from jaxrl.hub.weights.tensor_format import read_headers
from jaxrl.hub.weights.weight_file import WeightFile
from jaxrl.models.base import Model, Spec
from jaxrl.models.configs import (
    Quantisation,
    implemented,
    parse_config,
    read_quantisation,
    with_vocabulary,
    without_quantisation,
)
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.decoder.score_head import SCORE_HEAD, check_classifier, classifier_settings, stored_classifier
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.models.lora import Lora
from jaxrl.models.registry import MODELS, OPTIONAL_TOWERS, AnyModel, AnySpec
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.models.vision.spec import VisionLanguageSpec, VisionSpec
from jaxrl.settings import listed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = leader_logger(__name__)

_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")

Head = Literal["text", "score", "stored"]
"""What a model is opened for: to give logits, to give scores even if that takes a new head, or as its files have it."""


class Pretrained:
    """The model that a config names. Nothing large is read until it is asked for."""

    def __init__(
        self,
        config: ModelConfig,
        processor_changes: Mapping[str, Any] | None = None,
        languages: Mapping[str, str | None] | None = None,
        key: str = "model.name",
        tower: bool | None = None,
        head: Head = "text",
    ) -> None:
        """An export keeps the changes to the image processor's settings, and the `src_lang` and `tgt_lang` given.

        `key` is the setting that gave the name, for messages. `tower` says whether to load an optional tower if the
        config does not, and means nothing to other models.
        """
        self.config, self._key, self._head = config, key, head
        self._tower = tower if config.vision is None else config.vision
        self.processor_changes = dict(processor_changes or {})
        self._languages = {key: code for key, code in (languages or {}).items() if code}
        self.files = Files(config.name, key, config.revision)
        self.adapter = Adapter(Files(config.adapter, "model.adapter")) if config.adapter else None
        if not self.adapter and CONFIG not in self.files.names and ADAPTER_CONFIG in self.files.names:
            self.adapter = Adapter(self.files)
            if not (base := self.adapter.settings.get("base_model_name_or_path")):
                remedy = "Set model.adapter to it, and name its base" if key == "model.name" else "Name a merged model"
                raise UserError(f"{key}: {config.name} is an adapter. {remedy}.")
            self.files = Files(base, f"The base model of {config.name}", self.adapter.settings.get("revision"))
        self.name = self.files.name

    @property
    def address(self) -> str:
        """The name, in a form that holds in any working directory."""
        return os.path.abspath(self.files.folder) if self.files.is_local else self.name

    @property
    def given_address(self) -> str:
        """The same for the name in the config, which may be an adapter's."""
        path = os.path.expanduser(self.config.name)
        return os.path.abspath(path) if os.path.isdir(path) else self.config.name

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        if (settings := self.files.read_json(CONFIG)) is None:
            is_a_run = "model" in self.files.names
            remedy = f"Name {self.name.rstrip('/')}/model." if is_a_run else "Name a model in the Hugging Face format."
            raise UserError(f"{self._key}: {self.name} has no config.json. {remedy}")
        return settings

    @cached_property
    def is_reward_model(self) -> bool:
        """Whether it has a score head. A classifier that jaxrl cannot run, or that is opened for text, is refused."""
        if stored_classifier(self.settings):
            model_class = MODELS.get(str(self.settings.get("model_type")))
            is_decoder = model_class is not None and issubclass(model_class, LanguageModel)
            check_classifier(self.settings, f"{self._key}: {self.name}", is_decoder=is_decoder)
        elif not (self.adapter and self.adapter.score_head):
            return self._head == "score"
        if self._head == "text":
            raise UserError(
                f"{self._key}: {self.config.adapter or self.config.name} is a reward model, which gives scores and no "
                "text. Name a language model here. A reward model goes in objective.rewards or after --reward, and "
                "objective.name=reward trains it further."
            )
        return True

    @cached_property
    def model_class(self) -> type[AnyModel]:
        # First, so that a classifier of another architecture is refused as one.
        _ = self.is_reward_model
        model_type, wanted = implemented("model_type", self.settings.get("model_type"), MODELS), self.config.vision
        if model_type in OPTIONAL_TOWERS:
            has_tower = needs_tower(self.config, self.adapter, self.settings) if self._tower is None else self._tower
            return VisionLanguageModel if has_tower else LanguageModel
        if wanted not in (None, MODELS[model_type] is VisionLanguageModel):
            problem = "takes no images in jaxrl" if wanted else "always has its tower"
            raise UserError(f"model.vision: a {model_type} model {problem}. Leave it out.")
        return MODELS[model_type]

    @property
    def has_optional_tower(self) -> bool:
        """Whether the model also runs without its vision tower."""
        return issubclass(self.model_class, LanguageModel) and self.settings["model_type"] in OPTIONAL_TOWERS

    @property
    def awaits_images(self) -> bool:
        """Whether its tower is left out only because nothing has called for it so far."""
        return self.has_optional_tower and self._tower is None and not self.has_vision

    @cached_property
    def _stored_spec(self) -> AnySpec:
        return self.model_class.read_spec(self.settings)

    @cached_property
    def spec(self) -> AnySpec:
        """The architecture, with rows for any new tokens, and with any score head."""
        spec = replace(self._stored_spec, vocabulary=self.new_tokens.stop) if self.new_tokens else self._stored_spec
        return spec.with_score_head() if self.is_reward_model and isinstance(spec, DecoderSpec) else spec

    @cached_property
    def pad_id(self) -> int | None:
        """A reward model's score is read at the last token that is not this one, as in transformers."""
        named = self.settings.get("text_config", self.settings).get("pad_token_id")
        # A language model's own is often stale, since only a classifier reads it.
        candidates = named if stored_classifier(self.settings) else None, self.tokenizer.pad_token_id
        return next((id for id in candidates if isinstance(id, int)), self.tokenizer.eos_token_id)

    @property
    def starting_deviation(self) -> float:
        """That of the weights that are drawn at random."""
        config = parse_config(self.settings).get_text_config()
        if not (deviation := getattr(config, "initializer_range", None) or getattr(config, "init_std", None)):
            raise UserError(f"model.from_scratch is not implemented for {config.model_type}. Start from a checkpoint.")
        return deviation

    @property
    def vision_spec(self) -> VisionSpec:
        """The vision tower and connector of a model that `has_vision`."""
        assert isinstance(self.spec, VisionLanguageSpec)
        return self.spec.vision

    @cached_property
    def new_tokens(self) -> range:
        """The ids beyond the rows in the files, for which the config or the adapter gives the model rows."""
        rows = self._stored_spec.vocabulary
        adapted = [id for ids in self.adapter.token_ids.values() for id in ids] if self.adapter else []
        new = range(rows, max(adapted, default=0) + 1)
        if not self.config.resize_token_embeddings:
            return new
        if not isinstance(self._stored_spec, DecoderSpec):
            raise UserError(
                f"model.resize_token_embeddings is implemented for decoders, and {self.name} is none. Leave it out."
            )
        if self._stored_spec.layer_embedding_width:
            raise UserError(
                f"model.resize_token_embeddings is not implemented for {self.name}, which has an embedding for each "
                "layer. Use tokens that its vocabulary has spare."
            )
        wanted = range(rows, max(self.tokenizer.get_vocab().values()) + 1)
        if not wanted:
            raise UserError(
                f"model.resize_token_embeddings: {self.name} has a row for every token. Leave it out. "
                "Under LoRA, train the rows of tokens that you added with model.lora.trainable_token_indices."
            )
        if self.adapter and wanted != new:
            raise UserError("model.resize_token_embeddings cannot add rows to an adapter. Start from the merged model.")
        return wanted

    def plain_model(self, lora: Lora | None = None, frozen_parts: tuple[str, ...] = ()) -> AnyModel:
        """The model with none of the config's settings, for the names and shapes of its weights."""
        return self.model_class(self.spec, lora=lora, frozen_parts=frozen_parts)  # type: ignore[arg-type]

    def model(self, platform: str, remat: str = "auto") -> AnyModel:
        """The model as the config has it run on `platform`: cpu, gpu or tpu."""
        model = self.model_class.for_platform(self.spec, platform, self.config.dtype, remat)
        if self.config.freeze_vision and not self.has_vision:
            raise UserError(f"model.freeze_vision: {self.name} has no vision tower. Leave it out.")
        lora = None
        if self.adapter:
            lora = stored_lora(self.adapter, self.config, model)
        elif self.config.lora:
            lora = new_lora(self.config.lora, model, self.new_tokens)
        return replace(model, lora=lora, frozen_parts=("vision",) if self.config.freeze_vision else ())

    @cached_property
    def generation_settings(self) -> dict[str, Any]:
        """The contents of `generation_config.json`, or else what `config.json` says about generating."""
        if settings := self._tokenizer_source.read_json(GENERATION_CONFIG) or self.files.read_json(GENERATION_CONFIG):
            return settings
        from transformers import GenerationConfig

        keys = {
            key for key in vars(GenerationConfig()) if key not in _INCIDENTAL and not key.startswith(("_", "output"))
        }
        settings = self.settings.get("text_config", {}) | self.settings
        return {key: value for key, value in settings.items() if key in keys and value is not None}

    @property
    def _tokenizer_source(self) -> Files:
        """An adapter, if it was saved with a tokenizer."""
        return self.adapter.files if self.adapter and self.adapter.files.has("tokenizer_config.json") else self.files

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return load_tokenizer(self._tokenizer_source, self.config.chat_template_path, self.has_vision)

    @property
    def has_vision(self) -> bool:
        return issubclass(self.model_class, VisionLanguageModel)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every token that ends a completion."""
        ids = {*self._named_stop_ids, self.tokenizer.eos_token_id, *turn_end_ids(self.tokenizer)}
        return tuple(sorted(id for id in ids if id is not None))

    @property
    def _named_stop_ids(self) -> list[int]:
        named = self.generation_settings.get("eos_token_id")
        return listed(named) or []

    @cached_property
    def weight_files(self) -> list[WeightFile]:
        if WEIGHTS in self.files.names:
            return self.files.open([WEIGHTS])
        index = self.files.read_json(WEIGHTS_INDEX)
        if not index or not index.get("weight_map"):
            raise UserError(
                f"{self._key}: {self.name} has no {WEIGHTS}. Pickled weights are never read: "
                "load the model in transformers and write it again with save_pretrained."
            )
        names = sorted(set(index["weight_map"].values()))
        if missing := [name for name in names if not self.files.has(name)]:
            raise UserError(f"{self._key}: {self.name} lacks {', '.join(missing)}. Copy or download the model again.")
        return self.files.open(names)

    @cached_property
    def _quantisation(self) -> Quantisation | None:
        """Tells the user, the first time that it is asked for."""
        if quantisation := read_quantisation(self.settings):
            logger.warning(
                f"{self.name} is stored in {quantisation.name}. Its weights are widened as they load, so they take "
                "the memory of an unquantised model, and an export is not quantised."
            )
        return quantisation

    def open_weights(self, model: Model[Spec], *, may_cache: bool = True, seed: int = 0) -> Stored:
        """The tensors in the files, as `model` holds them: widened, fused, and with rows for any new tokens.

        `seed` draws a score head that the files lack.
        """
        files = self.files.cache_if_small(self.weight_files) if may_cache else self.weight_files
        in_files = read_headers(files)
        tensors = widened(in_files, self._quantisation) if self._quantisation else in_files
        renamed = {model.naming.current(name): tensor for name, tensor in tensors.items()}
        stored = Stored(fuse_experts(renamed, model.naming, self.name), self.name)
        if model.spec.vocabulary > self._stored_spec.vocabulary:
            stored.grow_tables(self._stored_spec.vocabulary, model.spec.vocabulary)
        if isinstance(model, LanguageModel) and model.is_reward_model:
            stored.drop_copies(model.naming)
            if self.adapter and self.adapter.score_head:
                stored.tensors[SCORE_HEAD] = self.adapter.score_head
            elif not stored_classifier(self.settings):
                head = NewHead((1, model.spec.width), "F32", seed, self.starting_deviation)
                stored.tensors.setdefault(SCORE_HEAD, head)
        return stored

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
        additions: list[object] = []
        if self.adapter:
            lora = self.adapter.lora(self.plain_model().naming)
            additions += [self.adapter.weight_file.sha256, lora.scale, *lora.token_rows]
        if self.new_tokens:
            additions.append(self.new_tokens.stop)
        if not additions:
            return self.base_digest
        return hashlib.sha256(" ".join(map(str, [self.base_digest, *additions])).encode()).hexdigest()

    def text_files(self) -> dict[str, bytes]:
        """The tokenizer's files and the generation config, which a model's folder and an adapter's both get."""
        generation = dict(self.generation_settings)
        # A template may end a turn with a token at which the starting model does not stop.
        if taught := [id for id in self.stop_ids if id not in self._named_stop_ids]:
            generation["eos_token_id"] = [*self._named_stop_ids, *taught]
            # With this flag, transformers may make the settings anew from `config.json`.
            generation.pop("_from_model_config", None)
        files = tokenizer_files(self._tokenizer_source, self.tokenizer, self._languages, self.is_reward_model)
        return files | {GENERATION_CONFIG: as_json(generation)}

    def save_description(self, folder: epath.Path, dtype: str) -> None:
        """Writes everything but the weights, in place of any description that is there. `config.json` comes last."""
        settings = without_quantisation(self.settings) | {"dtype": dtype}
        settings.pop("torch_dtype", None)
        if self.new_tokens:
            settings = with_vocabulary(settings, self.new_tokens.stop)
        if self.is_reward_model:
            settings = classifier_settings(settings, self.pad_id)
        files = processor_files(self.files, self.processor_changes) if "vision_config" in settings else {}
        # LLaVA-NeXT's config repeats its processor's grids.
        settings |= {key: x for key, x in self.processor_changes.items() if key == "image_grid_pinpoints"}
        files[CONFIG] = settings
        replace_description(folder, self.text_files() | {name: as_json(contents) for name, contents in files.items()})

"""LoRA adapters in PEFT's folder format."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from jaxrl.errors import UserError
from jaxrl.hub.files import Files
from jaxrl.hub.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxrl.hub.weights.expert_adapters import WEIGHTS, from_peft, is_of_experts
from jaxrl.hub.weights.stored import Stored
from jaxrl.hub.weights.tensor_format import Readable, read_header
from jaxrl.hub.weights.weight_file import WeightFile
from jaxrl.models.base import Model, Spec
from jaxrl.models.decoder.score_head import SCORE_HEAD
from jaxrl.models.lora import EMBEDDING, PARTS, Lora
from jaxrl.models.naming import Naming

PREFIX = "base_model.model."

# PEFT's settings that change what an adapter computes. Each must be unset.
_UNIMPLEMENTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "layers_to_transform", "layer_replication"),
    *("lora_bias", "fan_in_fan_out", "alora_invocation_tokens"),
    *("use_qalora", "arrow_config", "use_bdlora", "megatron_config", "kasa_config"),
)
# Others, such as PiSSA and Astra, also rewrite the base weights, so the adapter is of no use on the base that it names.
_HARMLESS_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_FUSED_RANKS = (
    " PEFT doubles the experts' rank when target_modules is all-linear or has the names of their matrices. For a new "
    "adapter, list the other layers there, and set target_parameters=['gate_up_proj', 'down_proj']."
)
# For any classifier, PEFT lists all of these among the `modules_to_save`.
_HEADS = {"score", "classifier", "pre_classifier"}


class Adapter:
    """A LoRA adapter in PEFT's format."""

    def __init__(self, files: Files) -> None:
        self.files = files

    @cached_property
    def settings(self) -> dict[str, Any]:
        if (settings := self.files.read_json(ADAPTER_CONFIG)) is None:
            raise UserError(f"{self.files.key}: {self.files.name} has no {ADAPTER_CONFIG}. Name a PEFT LoRA adapter.")
        refused = [key for key in _UNIMPLEMENTED if settings.get(key)]
        refused += [
            key for key, value in [("peft_type", "LORA"), ("bias", "none")] if settings.get(key, value) != value
        ]
        if not _HEADS.issuperset(settings.get("modules_to_save") or ()):
            refused.append("modules_to_save")
        if str(settings.get("init_lora_weights", True)).lower() not in _HARMLESS_STARTS:
            refused.append("init_lora_weights")
        if any(target.rpartition(".")[2] not in WEIGHTS for target in settings.get("target_parameters") or ()):
            refused.append("target_parameters")
        if refused:
            is_fused = refused[0] == "rank_pattern" and r".*\.gate_up_proj" in settings["rank_pattern"]
            raise UserError(
                f"The adapter {self.files.name} has {refused[0]}={settings[refused[0]]!r}, which jaxrl does not "
                f"implement. Merge it into its model with PEFT, and start from that.{_FUSED_RANKS if is_fused else ''}"
            )
        return settings

    @property
    def token_ids(self) -> dict[str, tuple[int, ...]]:
        """The tokens whose rows the adapter holds, by table."""
        indices = self.settings.get("trainable_token_indices") or {}
        tables = indices if isinstance(indices, dict) else {EMBEDDING: indices}
        return {table.rpartition(".")[2]: tuple(ids) for table, ids in tables.items() if ids}

    @cached_property
    def weight_file(self) -> WeightFile:
        if ADAPTER_WEIGHTS not in self.files.names:
            raise UserError(
                f"{self.files.key}: {self.files.name} has no {ADAPTER_WEIGHTS}. Pickled weights are never read: "
                "load the adapter in PEFT and write it again with save_pretrained."
            )
        return self.files.open([ADAPTER_WEIGHTS])[0]

    @cached_property
    def score_head(self) -> Readable | None:
        """That of a reward model, which takes the place of any that the base has."""
        if not self.settings.get("modules_to_save") and self.settings.get("task_type") != "SEQ_CLS":
            return None
        head = read_header(self.weight_file).get(PREFIX + SCORE_HEAD)
        if head and head.shape[0] != 1:
            raise UserError(
                f"{self.files.key}: {self.files.name} is a classifier with {head.shape[0]} labels, but a reward is "
                "one number. Choose a classifier with one label."
            )
        return head

    def open_weights(self, naming: Naming) -> Stored:
        """LoRA's own tensors."""
        return Stored(self._tensors(self.files.cache_if_small([self.weight_file])[0], naming), self.files.name)

    def _tensors(self, file: WeightFile, naming: Naming) -> dict[str, Readable]:
        stored = {name.removeprefix(PREFIX): tensor for name, tensor in read_header(file).items()}
        if self.score_head:
            del stored[SCORE_HEAD]
        tensors = from_peft(stored, self.settings.get("target_parameters") or (), self.settings.get("r", 8))
        return {naming.current(name): tensor for name, tensor in tensors.items()}

    def _tensor_names(self, naming: Naming) -> list[str]:
        return list(self._tensors(self.weight_file, naming))

    @property
    def adapts_images(self) -> bool:
        """Whether it has factors for a vision tower or a connector."""
        return any(re.search(r"vision|visual|multi_modal", name) for name in read_header(self.weight_file))

    def warnings(self, naming: Naming) -> Iterator[str]:
        """Where training on from this adapter differs from what PEFT would do."""
        if self.settings.get("lora_dropout"):
            yield "The adapter asks for lora_dropout. jaxrl trains it without."
        if unused := [name for name in self._tensor_names(naming) if re.search(naming.unused, name)]:
            yield f"{len(unused)} of the adapter's tensors are left out, as their layers are not run: {unused[0]}."

    def lora(self, naming: Naming) -> Lora:
        """Reads the adapter's settings. The adapted layers are those that have tensors, whatever chose them."""
        settings = self.settings
        names = [name for name in self._tensor_names(naming) if not re.search(naming.unused, name)]
        if foreign := [name for name in names if not name.endswith(tuple(PARTS.values()))]:
            raise UserError(
                f"The adapter {self.files.name} holds {foreign[0]}, which is no part of LoRA. Merge it into its model "
                "with PEFT, and start from that."
            )
        # Stacked layers are adapted alike, so the first stands for all.
        targets, parameters = (
            tuple(sorted({re.sub(r"\.\d+\.", ".0.", name, count=1) for name in each})) for each in _adapted(names)
        )
        # A tied head may be listed too, but has no rows of its own.
        held = {name.split(".")[-3] for name in names if name.endswith(PARTS["token_rows"])}
        token_rows = tuple((x, ids) for x, ids in sorted(self.token_ids.items()) if x in held or x == EMBEDDING)
        rank, alpha = settings.get("r", 8), settings.get("lora_alpha", 8)
        return Lora(rank, alpha, bool(settings.get("use_rslora")), targets, token_rows, parameters)


def _adapted(names: Collection[str]) -> tuple[set[str], set[str]]:
    """The linear layers and the experts' weights that have factors among the tensors `names`."""
    experts = {name.partition(".lora_")[0] for name in names if is_of_experts(name)}
    return {name.partition(".lora_")[0] for name in names if ".lora_" in name} - experts, experts


def _target_modules(naming: Naming, names: Collection[str]) -> list[str]:
    """The adapted layers among the tensors `names`: by their last parts where those pick no others, or else in full."""
    adapted, _ = _adapted(names)
    others = {name.removesuffix(".weight") for name in names if ".lora_" not in name} - adapted
    # PEFT takes the names that an expert's matrices have in the files for the experts too.
    others.update(*naming.expert_matrices.values())
    ends = {name.rpartition(".")[2] for name in adapted}
    # transformers' model may hold layers that ours never runs.
    has_plain_ends = naming.unused == Naming.unused and not any(end.isdigit() for end in ends)
    is_exact = has_plain_ends and not any(name.rpartition(".")[2] in ends for name in others)
    return sorted(ends if is_exact else adapted)


def adapter_settings(
    model: Model[Spec], names: Collection[str], base: str | None, revision: str | None
) -> dict[str, Any]:
    """The contents of `adapter_config.json`. `names` are those of all the model's tensors, with LoRA's."""
    lora = model.lora
    assert lora
    parameters = sorted({name[name.rindex("experts.") :] for name in _adapted(names)[1]})
    optional = {"target_parameters": parameters, "modules_to_save": ["score"] if model.is_reward_model else None}
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.is_reward_model else model.peft_task,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "use_rslora": lora.use_rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(model.naming, names),
        "trainable_token_indices": dict(lora.token_rows) or None,
        "inference_mode": True,
    } | {key: value for key, value in optional.items() if value}

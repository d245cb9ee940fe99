"""Tune Hugging Face language models with JAX.

Each name loads on first use. So the losses and collators need only jax, and a program may still set JAX's
environment variables after `import jaxrl`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl.collate.padding import pad_to_length
    from jaxrl.collate.pairs import concatenated_forward, concatenated_inputs
    from jaxrl.collate.permutation import local_perm, permutation_batch
    from jaxrl.collate.seq2seq import shift_tokens_right
    from jaxrl.collate.truncation import truncate_with_protected_tokens
    from jaxrl.data.seq2seq.collator import Seq2SeqCollator
    from jaxrl.errors import RunError, UserError
    from jaxrl.inference.generation import generate
    from jaxrl.inference.loaded import LoadedModel
    from jaxrl.inference.loading import load_model, save_model
    from jaxrl.inference.samples import sample
    from jaxrl.losses.advantages import group_advantages
    from jaxrl.losses.distillation import distillation_loss
    from jaxrl.losses.dpo import dpo_loss
    from jaxrl.losses.grpo import grpo_loss
    from jaxrl.losses.kto import kto_loss
    from jaxrl.losses.likelihood import cross_entropy, sequence_logps
    from jaxrl.losses.reference_free import cpo_loss, orpo_loss, simpo_loss
    from jaxrl.losses.reward import reward_loss
    from jaxrl.losses.weighted import WeightedSum
    from jaxrl.ops.output_head import token_logps
    from jaxrl.training.callbacks.base import Callback
    from jaxrl.training.config import Config
    from jaxrl.training.evaluation import evaluate
    from jaxrl.training.trainer import train

__version__ = "0.1.0"

__all__ = [
    "Callback",
    "Config",
    "LoadedModel",
    "RunError",
    "Seq2SeqCollator",
    "UserError",
    "WeightedSum",
    "concatenated_forward",
    "concatenated_inputs",
    "cpo_loss",
    "cross_entropy",
    "distillation_loss",
    "dpo_loss",
    "evaluate",
    "generate",
    "group_advantages",
    "grpo_loss",
    "kto_loss",
    "load_model",
    "local_perm",
    "orpo_loss",
    "pad_to_length",
    "permutation_batch",
    "reward_loss",
    "sample",
    "save_model",
    "sequence_logps",
    "shift_tokens_right",
    "simpo_loss",
    "token_logps",
    "train",
    "truncate_with_protected_tokens",
]

_LAZY = {
    "Callback": "jaxrl.training.callbacks.base",
    "Config": "jaxrl.training.config",
    "LoadedModel": "jaxrl.inference.loaded",
    "RunError": "jaxrl.errors",
    "Seq2SeqCollator": "jaxrl.data.seq2seq.collator",
    "UserError": "jaxrl.errors",
    "WeightedSum": "jaxrl.losses.weighted",
    "concatenated_forward": "jaxrl.collate.pairs",
    "concatenated_inputs": "jaxrl.collate.pairs",
    "cpo_loss": "jaxrl.losses.reference_free",
    "cross_entropy": "jaxrl.losses.likelihood",
    "distillation_loss": "jaxrl.losses.distillation",
    "dpo_loss": "jaxrl.losses.dpo",
    "evaluate": "jaxrl.training.evaluation",
    "generate": "jaxrl.inference.generation",
    "group_advantages": "jaxrl.losses.advantages",
    "grpo_loss": "jaxrl.losses.grpo",
    "kto_loss": "jaxrl.losses.kto",
    "load_model": "jaxrl.inference.loading",
    "local_perm": "jaxrl.collate.permutation",
    "orpo_loss": "jaxrl.losses.reference_free",
    "pad_to_length": "jaxrl.collate.padding",
    "permutation_batch": "jaxrl.collate.permutation",
    "reward_loss": "jaxrl.losses.reward",
    "sample": "jaxrl.inference.samples",
    "save_model": "jaxrl.inference.loading",
    "sequence_logps": "jaxrl.losses.likelihood",
    "shift_tokens_right": "jaxrl.collate.seq2seq",
    "simpo_loss": "jaxrl.losses.reference_free",
    "token_logps": "jaxrl.ops.output_head",
    "train": "jaxrl.training.trainer",
    "truncate_with_protected_tokens": "jaxrl.collate.truncation",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__

"""Tunix's `DPOTrainer`. It runs under an interpreter that has Tunix and no jaxrl."""

import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Rows, Timing, between

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxrl", "tunix-benchmark")


def load_model(folder: Path, settings: dict[str, Any]) -> Any:
    """The loader refuses a weight that is missing or has another shape."""
    from tunix.models.llama3 import model, params

    # Tunix's Llama does not pass its config's `rope_theta` on, and would be another model for the same cost.
    model.apply_rope = partial(model.apply_rope, rope_theta=settings["rope_theta"])
    config = model.ModelConfig(
        num_layers=settings["num_hidden_layers"],
        vocab_size=settings["vocab_size"],
        embed_dim=settings["hidden_size"],
        hidden_dim=settings["intermediate_size"],
        num_heads=settings["num_attention_heads"],
        head_dim=settings["hidden_size"] // settings["num_attention_heads"],
        num_kv_heads=settings["num_key_value_heads"],
        rope_theta=settings["rope_theta"],
        norm_eps=settings["rms_norm_eps"],
        weight_tying=settings["tie_word_embeddings"],
        remat_config=model.RematConfig.NONE,
    )
    return params.create_model_from_safe_tensors(str(folder), config, dtype="float32")


def time_tunix(model: str, rows: Rows, batch: int) -> Timing:
    """At its best: no remat, and batches that are tokenised beforehand. The prompts have one length, as do answers."""
    import huggingface_hub
    import jax
    import numpy as np
    import optax
    from flax import nnx
    from tokenizers import Tokenizer
    from tunix.sft.dpo.dpo_trainer import DPOTrainer, DPOTrainingConfig, TrainingInput

    # Like jaxrl, it keeps its compiled programs between runs.
    jax.config.update("jax_compilation_cache_dir", str(CACHE.expanduser()))
    folder = Path(model if Path(model).is_dir() else huggingface_hub.snapshot_download(model, allow_patterns=FILES))
    settings = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(pairs: Rows) -> TrainingInput:
        arrays = {}
        for name in ("prompt", "chosen", "rejected"):
            end = [] if name == "prompt" else [settings["eos_token_id"]]
            ids = np.array([tokenizer.encode(pair[name]).ids + end for pair in pairs], np.int32)
            arrays |= {f"{name}_ids": ids, f"{name}_mask": np.ones_like(ids)}
        return TrainingInput(**arrays)

    batches = [encode(rows[first : first + batch]) for first in range(0, len(rows), batch)]
    policy, reference = load_model(folder, settings), load_model(folder, settings)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-6, weight_decay=0.0))
    # With no options for logging or checkpoints, it writes no file and starts no logging service.
    trainer = DPOTrainer(policy, reference, optimizer, DPOTrainingConfig(eval_every_n_steps=len(batches)))
    # Counters that are not yet on a device would make the second step compile again.
    for part in (trainer.optimizer, trainer.grad_accumulator):
        nnx.update(part, jax.device_put(nnx.state(part), jax.devices()[0]))
    moments = []

    def timed_batches() -> Iterator[TrainingInput]:
        moments.append(time.perf_counter())
        for inputs in batches:
            yield inputs
            jax.block_until_ready(nnx.state(policy))
            moments.append(time.perf_counter())

    trainer.train(timed_batches())
    history = partial(trainer.metrics_logger.get_metric_history, "", mode="train")
    loss, chosen, norm = (float(history(name)[0]) for name in ("loss", "log_probs/chosen", "grad_norm"))
    if not math.isclose(loss, math.log(2), abs_tol=1e-3):
        raise RuntimeError(f"Tunix's first loss is {loss}, not ln 2, so its reference is not its policy.")
    note = f"Its first step has loss {loss:.4f}, logps/chosen {chosen:.3f} and grad_norm {norm:.3f}."
    return replace(between(moments), note=note)

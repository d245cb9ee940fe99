"""A check of a new machine, with a tiny random model and no download."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxrl.devices.hosts import from_every_host, from_leader
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.devices.runtime import start_runtime
from jaxrl.errors import RunError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.folder import WEIGHTS
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.saving import weight_files
from jaxrl.ops.attention.attention import Kernel
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.log import METRICS, read_lines
from jaxrl.storage import locate
from jaxrl.tools import kernel_errors
from jaxrl.tools.machine import describe_machine
from jaxrl.training.trainer import train

_SIZES = {"vocab_size": 128, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
_STEPS = 6


def selfcheck(output_dir: str | None) -> Iterator[str]:
    """Yields a line for each check that passes, and raises `RunError` at the first that does not."""
    start_runtime()
    yield f"{describe_machine()}, jax {jax.__version__}"
    kernel: Kernel = "pallas" if jax.devices()[0].platform == "tpu" else "interpreted"
    yield _compare(f"the {kernel} attention kernel", partial(kernel_errors.attention, kernel))
    with TemporaryDirectory() as scratch:
        _write_tiny_model(Path(scratch))
        name = from_leader(lambda: f"selfcheck-{os.urandom(4).hex()}")
        folder = RunFolder(locate(output_dir or scratch) / name)
        yield from _check_training(folder, scratch)
        from_leader(folder.path.rmtree)
    # Only some models need these, so a failure here comes after all that the others need has passed.
    yield _compare("attention with sinks (gpt-oss)", partial(kernel_errors.attention_with_sinks, kernel))
    yield _compare("the grouped product (experts)", partial(kernel_errors.grouped, kernel))
    yield _compare("the delta rule (Qwen3.5)", kernel_errors.delta_rule)


def _compare(name: str, measure_error: Callable[[], float]) -> str:
    error = np.max(from_every_host(measure_error))
    _require(error < 0.02, f"{name} differs from plain XLA by {error:.1%}")
    return f"{name} is within {error:.2%} of plain XLA, forward and backward"


def _check_training(folder: RunFolder, model: str) -> Iterator[str]:
    pairs = [{"prompt": "3 " * (1 + 7 * n), "chosen": "4 5", "rejected": "6 7 8"} for n in range(8)]
    config: dict[str, Any] = {
        "output_dir": os.fspath(folder.path),
        "model": {"name": model},
        "objective": {"name": "dpo"},
        "data": {"max_length": 64},
        "optimizer": {"learning_rate": 1e-3},
        "train": {"steps": _STEPS, "save_every": _STEPS // 2},
    }

    def run() -> tuple[list[float], str]:
        train(config, train_data=pairs)
        losses = from_leader(lambda: [line["loss"] for line in read_lines(folder.path / METRICS)])
        return losses, from_leader(lambda: hashlib.sha256((folder.model / WEIGHTS).read_bytes()).hexdigest())

    losses, weights = run()
    _require(abs(losses[0] - math.log(2)) < 0.01, f"the first DPO loss is {losses[0]}, not ln 2")
    _require(losses[-1] < losses[0] / 2, f"the loss does not fall: {losses}")
    yield f"{_STEPS} DPO steps took the loss from {losses[0]:.3f} to {losses[-1]:.3f}"
    from_leader((folder.checkpoints / str(_STEPS)).rmtree)
    from_leader(partial(folder.update_manifest, finished=False))
    _require(run() == (losses, weights), "a resumed run differs from the unbroken one")
    yield f"resuming from step {_STEPS // 2} gave the same losses and weights, bit for bit"


def _write_tiny_model(folder: Path) -> None:
    """Every host writes the same model for itself."""
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0} | {str(n): n for n in range(1, 10)}, unk_token="1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | _SIZES | _HEADS))

    rng, mesh = np.random.default_rng(0), make_mesh(MeshConfig(), jax.local_devices()[:1])
    model = Pretrained(ModelConfig(name=str(folder))).plain_model()
    abstract = model.abstract_params(mesh)
    params = jax.tree.map(lambda x: jax.device_put(np.float32(rng.normal(0, 0.3, x.shape)), x.sharding), abstract)
    for name, write in weight_files(model, params, np.float32, None):
        write(folder / name)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RunError(f"The self-check failed: {problem}. Do not train on this machine until that is explained.")

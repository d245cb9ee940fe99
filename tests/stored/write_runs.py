"""Writes the runs of the current format, once: `python -m tests.stored.write_runs`.

`format-N/` gets tiny models, their data, and a run of each objective that a SIGTERM stopped. `expected/` beside them
has the log of each run left unbroken, and the weights that its checkpoint exports to.
"""

import contextlib
import shutil
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import jaxrl
from jaxrl.runs.checkpoints import FORMAT_VERSION
from jaxrl.runs.export import export
from tests import tiny, tiny_seq2seq, tiny_vision, tiny_xlnet
from tests.models import families
from tests.training.runs import interrupted

STOP = 3
SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
# The steps after the stop begin a second shuffled epoch.
COMMON = {
    "model": {"name": "llama"},
    "optimizer": {"learning_rate": 3e-3},
    "train": {"steps": 5, "batch_size": 4, "seed": 1},
    "mesh": {"fsdp": 1},
}
LORA = {"rank": 2, "alpha": 4}
PAIRS = {"train": "pairs.jsonl", "max_length": 48}
PROMPTS = {"train": "prompts.jsonl", "max_prompt_length": 32}
# Between them they hold each thing that a run saves or derives from its seed: a best step, frozen weights, stacks of
# unlike layers, a new head, a half-used rollout, dropout's keys and XLNet's memory.
RUNS = {
    "sft": {
        "model": {"name": "qwen3_5_moe"},
        "objective": {"name": "sft"},
        "data": {"train": "chats.jsonl", "eval_fraction": 0.2, "max_length": 64, "row_length": 64},
        "train": COMMON["train"] | {"eval_every": 2, "metric_for_best_model": "loss"},
    },
    "dpo": {
        "model": {"name": "qwen3_vl", "lora": LORA},
        "objective": {"name": "dpo"},
        "data": {"train": "images.jsonl", "max_length": 96},
    },
    "kto": {"objective": {"name": "kto"}, "data": PAIRS},
    "reward": {"objective": {"name": "reward"}, "data": PAIRS},
    "grpo": {
        "objective": {"name": "grpo", "rewards": {"name": "regex", "pattern": "[a-z]"}, "beta": 0.1}
        | {"num_generations": 4, "max_completion_length": 6, "steps_per_generation": 2},
        "data": PROMPTS,
    },
    "distill": {"objective": {"name": "distill", "teacher": "./teacher", "max_completion_length": 6}, "data": PROMPTS},
    "seq2seq": {
        "model": {"name": "t5"},
        "objective": {"name": "seq2seq"},
        "data": {"train": "translations.jsonl", "max_source_length": 16, "max_target_length": 12},
    },
    "plm": {
        "model": {"name": "xlnet"},
        "objective": {"name": "plm", "num_predict": 6, "perm_size": 6},
        "data": {"train": "lines.jsonl", "max_length": 24},
    },
}


def write_models():
    tiny.write_model(Path("llama"), **SIZES)
    tiny.write_model(Path("teacher"), seed=1, **SIZES)
    families.write_random(Path("qwen3_5_moe"), "qwen3_5_moe_text", hidden_size=8, head_dim=8, linear_value_head_dim=4)
    tiny_vision.write_newer_model(Path("qwen3_vl"), "qwen3_vl")
    tiny_seq2seq.write_model(Path("t5"), "t5", d_model=8, d_ff=12, num_layers=2)
    tiny_xlnet.write_model(Path("xlnet"), dropout=0.1)


def write_data():
    pairs = tiny.text_pairs(10)
    for number, size in enumerate([(40, 28), (9, 60), (16, 16)]):
        tiny_vision.noise(*size, seed=number).save(f"{number}.png")
    files = {
        "pairs": pairs,
        "prompts": [{"prompt": pair["prompt"]} for pair in pairs],
        "chats": [{"messages": [tiny.user(pair["prompt"]), tiny.assistant(pair["chosen"])]} for pair in pairs],
        "images": [tiny_vision.pair([f"{n % 3}.png"] if n % 4 else [], "q" * (n + 1)) for n in range(10)],
        "translations": tiny_seq2seq.pairs(10),
        "lines": tiny_xlnet.lines(16),
    }
    for name, rows in files.items():
        tiny.write_lines(Path(f"{name}.jsonl"), rows)


def write_run(name, scratch):
    config, expected = COMMON | RUNS[name], Path("expected", name)
    expected.mkdir(parents=True)
    jaxrl.train(config | {"output_dir": scratch / "unbroken"})
    shutil.copy(scratch / "unbroken" / "metrics.jsonl", expected)
    interrupted(config | {"output_dir": name}, after=STOP)
    shutil.copy(Path(export(name, str(scratch / "model"), STOP, "float32"), "model.safetensors"), expected)
    if "lora" in config["model"]:
        adapter = export(name, str(scratch / "adapter"), STOP, "float32", adapter=True)
        shutil.copy(Path(adapter, "adapter_model.safetensors"), expected)


def make_portable(run):
    """Makes paths relative, takes the host's name out, and drops the report, which is large and is never read."""
    (run / "report.html").unlink()
    for marker in run.rglob("commit_success.txt"):
        marker.write_text(marker.read_text().replace(f"{Path.cwd()}/", ""))
    manifest = run / "run.json"
    manifest.write_text(manifest.read_text().replace(f"{Path.cwd()}/", ""))
    for events in list((run / "tensorboard").iterdir()):
        events.rename(events.with_name(events.name.replace(f".{socket.gethostname()}.", ".host.")))


if __name__ == "__main__":
    folder = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}")
    if folder.exists():
        raise SystemExit(f"{folder} exists, and a stored run is never rewritten. A new format gets a new folder.")
    folder.mkdir()
    with contextlib.chdir(folder):
        write_models()
        write_data()
        for name in RUNS:
            with TemporaryDirectory() as scratch:
                write_run(name, Path(scratch))
            make_portable(Path(name))

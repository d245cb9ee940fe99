"""Writes the runs of the current format, once: `python -m tests.stored.write_runs`.

`format-N/` gets a model, its data, and two DPO runs that a SIGTERM stopped. `expected/` beside them has the log of
each run left unbroken, and the weights that its checkpoint exports to.
"""

import contextlib
import json
import shutil
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import jaxrl
from jaxrl.runs.checkpoints import FORMAT_VERSION
from jaxrl.runs.export import export
from tests import tiny
from tests.training.runs import interrupted

STOP = 2
SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
# The steps after the stop end one shuffled epoch with a short batch, and begin another.
COMMON = {"objective": {"name": "dpo"}, "train": {"steps": 6, "batch_size": 4, "seed": 1}, "mesh": {"fsdp": 1}}
RUNS = {
    "full": {
        "model": {"name": "model"},
        "data": {"train": "texts.jsonl", "max_length": 32},
        "optimizer": {"learning_rate": 1e-2, "schedule": "cosine", "warmup_steps": 1, "weight_decay": 0.1},
    },
    "lora": {
        "model": {"name": "model", "lora": {"rank": 2, "alpha": 4}},
        "data": {"train": "chats.jsonl", "max_length": 64},
        "optimizer": {"name": "adafactor", "learning_rate": 1e-2},
    },
}


def write_inputs():
    tiny.write_model(Path("model"), **SIZES)
    pairs = tiny.text_pairs(10)
    turns = {"prompt": tiny.user, "chosen": tiny.assistant, "rejected": tiny.assistant}
    tiny.write_lines(Path("texts.jsonl"), pairs)
    tiny.write_lines(Path("chats.jsonl"), [{key: [turns[key](pair[key])] for key in pair} for pair in pairs])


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
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"base_model": "model"}, indent=2) + "\n")
    for events in list((run / "tensorboard").iterdir()):
        events.rename(events.with_name(events.name.replace(f".{socket.gethostname()}.", ".host.")))


if __name__ == "__main__":
    folder = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}")
    if folder.exists():
        raise SystemExit(f"{folder} exists, and a stored run is never rewritten. A new format gets a new folder.")
    folder.mkdir()
    with contextlib.chdir(folder):
        write_inputs()
        for name in RUNS:
            with TemporaryDirectory() as scratch:
                write_run(name, Path(scratch))
            make_portable(Path(name))

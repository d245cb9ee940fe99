"""A spot TPU's day on this machine: watch.sh trains on two local workers, and is preempted during an evaluation.

gcloud and the bucket are stand-ins. The scripts, the installation, the model and the data are real.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import yaml

from tests.requirements import LOCK_PYTHON
from tests.runs.cloud_storage import CloudStorage
from tests.tpu.cloud import STAND_INS, TPU
from tests.tpu.rehearsal_driver import EVALUATION_BEGINS, EVALUATION_ENDS

STEPS, EVAL_EVERY, BATCH_SIZE, EVAL_PAIRS = 6, 3, 4, 16
# What the workers need of this machine's settings to reach the package index and the hub.
NETWORK_SETTINGS = re.compile(r"(HF|UV|PIP|SSL_CERT)_[A-Z_]+|HTTPS?_PROXY|REQUESTS_CA_BUNDLE")


def require(condition, complaint):
    if not condition:
        sys.exit(f"The rehearsal failed: {complaint}")


def write_project(folder, data, model):
    """The user's working directory: a config, the driver, and the first pairs of `data`."""
    (folder / "data").mkdir(parents=True)
    for split, count in (("train", STEPS * BATCH_SIZE), ("eval", EVAL_PAIRS)):
        source = data / f"{split}.jsonl" if data else TPU.parent / f"configs/data/pairs-{split}.jsonl"
        require(source.is_file(), f"there is no {source}.")
        with source.open("rb") as lines:
            (folder / "data" / f"{split}.jsonl").write_bytes(b"".join(itertools.islice(lines, count)))
    if Path(model).is_dir():
        (folder / "data/model").symlink_to(Path(model).resolve())
        model = "data/model"
    settings = {
        "output_dir": "gs://bucket/run",
        "model": {"name": model},
        "objective": {"name": "dpo"},
        "data": {"train": "data/train.jsonl", "eval": "data/eval.jsonl", "max_length": 256},
        "optimizer": {"learning_rate": 2e-5},
        "train": {"steps": STEPS, "batch_size": BATCH_SIZE, "eval_every": EVAL_EVERY, "keep_checkpoints": 1},
    }
    (folder / "dpo.yaml").write_text(yaml.safe_dump(settings))
    shutil.copy(Path(__file__).with_name("rehearsal_driver.py"), folder / "driver.py")


def user_environment(root):
    """This machine's, with the stand-in gcloud, this Python, and a minute's sleep cut to two seconds."""
    (programs := root / "bin").mkdir()
    (programs / "gcloud").symlink_to(STAND_INS / "gcloud")
    (programs / f"python{LOCK_PYTHON}").symlink_to(Path(sys.executable).resolve())
    (programs / "sleep").write_text('#!/bin/sh\n[ "$1" != 60 ] || set 2\nexec /bin/sleep "$1"\n')
    (programs / "sleep").chmod(0o755)
    (root / "cloud").mkdir()
    path = os.pathsep.join([str(programs), os.environ["PATH"]])
    return os.environ | {"PATH": path, "CLOUD": str(root / "cloud"), "CLOUDSDK_COMPUTE_ZONE": "test-zone"}


def worker_options(root, bucket):
    """The options that keep the workers on the CPU and away from Google, and let them share downloads."""
    from huggingface_hub.constants import HF_HUB_CACHE

    (root / "left-out.txt").write_text("libtpu\n")
    url = f"http://{bucket.address}"
    variables = {
        "JAX_PLATFORMS": "cpu",
        "UV_EXCLUDE": root / "left-out.txt",
        "UV_MANAGED_PYTHON": 0,
        "UV_CACHE_DIR": root / "uv",
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "FSSPEC_GCS": json.dumps({"token": "anon", "endpoint_url": url}),
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "NO_GCE_CHECK": "true",
        "EPATH_USE_TF": "false",
        "no_proxy": "127.0.0.1",
    }
    # Should a client ask for metadata all the same, it asks the stand-in, and the rehearsal fails.
    variables |= {f"GCE_METADATA_{name}": bucket.address for name in ("HOST", "ROOT", "IP")}
    passed_on = [name for name, value in os.environ.items() if value and NETWORK_SETTINGS.fullmatch(name)]
    return [f"--env={name}={value}" for name, value in variables.items()] + [f"--secret={x}" for x in passed_on]


class Workers:
    """The two workers of the stand-in's TPU, as Google sees them."""

    def __init__(self, cloud):
        self.cloud = cloud

    def read(self, name):
        """The text of that file of the run, on each worker that has it."""
        return [path.read_text() for path in sorted(self.cloud.glob(f"workers/*/jaxrl-tpu/run/{name}"))]

    def log(self):
        return "".join(self.read("log"))

    def send(self, number):
        for pid in self.read("pid"):
            with suppress(ProcessLookupError):
                os.killpg(os.getpgid(int(pid)), number)

    def preempt(self):
        """Signals every process as a shutdown does, and takes the TPU away. Returns the log."""
        (self.cloud / "vm").write_text("STOPPING\n")
        start = time.monotonic()
        self.send(signal.SIGTERM)
        self.send(signal.SIGHUP)
        while len(statuses := "".join(self.read("status")).split()) < 2:
            require(time.monotonic() - start < 600, f"the workers did not stop.\n{self.log()}")
            time.sleep(0.1)
        log = self.log()
        print(f"{log}Preempted: the workers ended with {' and '.join(statuses)} in {time.monotonic() - start:.0f} s.")
        require(set(statuses) <= {"129", "143"}, "those are not the statuses of a signal.")
        (self.cloud / "vm").write_text("PREEMPTED\n")
        return log


def train_through_a_preemption(root, project, bucket):
    environment = user_environment(root)
    subprocess.run([TPU / "check.sh", "dpo.yaml", "--copy=data"], cwd=project, env=environment, check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--spot", "--retries=1", "--copy=data", "--copy=dpo.yaml", "--pip=math-verify"]
    options += worker_options(root, bucket)
    command = [TPU / "watch.sh", "pod", "v5e-8", "driver.py", *options, "--", str(port), "dpo.yaml"]

    workers = Workers(root / "cloud")
    with subprocess.Popen(command, cwd=project, env=environment) as watch:
        try:
            while EVALUATION_BEGINS not in workers.log():
                require(watch.poll() is None, "watch.sh ended before the first evaluation.")
                time.sleep(0.1)
            first_log = workers.preempt()
            require(EVALUATION_ENDS not in first_log, "the evaluation was not cut short.")
            require(f"Step {EVAL_EVERY} is saved." in first_log, f"step {EVAL_EVERY} was not saved.")
            require(watch.wait() == 0, "watch.sh did not see the run through.")
        except BaseException:
            watch.terminate()
            workers.send(signal.SIGKILL)
            raise
    print(workers.log(), end="")
    require(f"Resuming from step {EVAL_EVERY}." in workers.log(), "the new TPU did not resume the run.")
    require(not bucket.unknown_requests, f"the bucket got unknown requests: {bucket.unknown_requests}")


def read_metrics(text):
    return {line["step"]: line for line in map(json.loads, text.splitlines())}


def print_losses(rehearsed, bfloat16, float32):
    runs = rehearsed, bfloat16, float32
    require(all(list(run) == list(range(1, STEPS + 1)) for run in runs), "a step is missing from the metrics.")
    print("\n| step | TPU's path, two hosts, preempted | CPU's path in bfloat16 | CPU's path in float32 |")
    print("| --- | --- | --- | --- |")
    for key, label in (("loss", "{}"), ("eval/loss", "evaluation at {}")):
        for step in (step for step, line in float32.items() if key in line):
            require(key in rehearsed[step], f"step {step} has no {key}.")
            print(f"| {label.format(step)} |", *(f"{run[step][key]:.4f} |" for run in runs))
            require(abs(rehearsed[step][key] - bfloat16[step][key]) < 0.1, "that is more than bfloat16's noise.")


def train_plainly(project, dtype):
    """The metrics of the same run on one host, along the CPU's path."""
    command = [sys.executable, "-m", "jaxrl", "train", "dpo.yaml", f"output_dir={dtype}", f"model.dtype={dtype}"]
    subprocess.run(command, cwd=project, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
    return read_metrics((project / dtype / "metrics.jsonl").read_text())


def compare_exports(start, rehearsed, plain):
    """Loads the models in transformers, and prints how alike the two runs' changes to the weights are."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def weights(name):
        model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        require(not any(report.values()), f"transformers did not load {name} whole: {report}")
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    AutoTokenizer.from_pretrained(rehearsed)
    before = weights(start)
    changes = [(weights(name) - before).double() for name in (rehearsed, plain)]
    cosine = float(torch.cosine_similarity(*changes, dim=0))
    print(f"\ntransformers loads the export. The two runs' changes to the weights have a cosine of {cosine:.3f}.")
    require(cosine > 0.9, "the two runs learnt different things.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl and eval.jsonl; by default the samples")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print("The workers get the pinned stack less libtpu, and run on the CPU.")

    with tempfile.TemporaryDirectory() as scratch, CloudStorage() as bucket:
        root = Path(scratch)
        project = root / "project"
        write_project(project, options.data, options.model)
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        train_through_a_preemption(root, project, bucket)
        bucket.shutdown()
        export = bucket.download("run/model/", root / "export")
        rehearsed = read_metrics(bucket.files("run/")["metrics.jsonl"].decode())
        bucket.reset()

        print_losses(rehearsed, train_plainly(project, "bfloat16"), train_plainly(project, "float32"))
        compare_exports(options.model, export, project / "float32/model")


if __name__ == "__main__":
    main()

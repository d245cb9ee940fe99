"""A user's machine and a TPU, made of the programs in stand_ins/. Remote commands really run, in temporary homes."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

TPU = Path(__file__).parents[2] / "tpu"
STAND_INS = Path(__file__).parent / "stand_ins"
TIMEOUT = 120
OPERANDS = {"create": ["v5e-16"], "check": ["dpo.yaml"], "launch": ["dpo.yaml"], "watch": ["v5e-16", "dpo.yaml"]}

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the workers' half of the scripts needs Linux")


class Cloud:
    """A user's working directory, and the folder in which the stand-ins keep a TPU named `pod`."""

    def __init__(self, root, tools):
        self.state, self.cwd = root / "cloud", root / "my project"
        self.state.mkdir()
        self.cwd.mkdir()
        (self.cwd / "dpo.yaml").write_text("output_dir: gs://bucket/run\n")
        self.env = {
            "PATH": f"{STAND_INS}:{tools}",
            "HOME": str(self.cwd),
            "CLOUD": str(self.state),
            "CLOUDSDK_COMPUTE_ZONE": "test-zone",
        }
        self.write("calls")
        self.write("newest", "1.0")

    def start(self, script, *arguments):
        command = [TPU / f"{script}.sh", *([] if script == "check" else ["pod"]), *arguments]
        return subprocess.Popen(
            command, cwd=self.cwd, env=self.env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def run(self, script, *arguments, status=0):
        return finish(self.start(script, *arguments), status)

    def watch(self, *arguments, status=0):
        return self.run("watch", *OPERANDS["watch"], *arguments, status=status)

    def launch(self, action, *overrides):
        """Launches, and waits until both stand-ins for jaxrl are at work."""
        self.write("plan", action, "0")
        self.run("launch", "dpo.yaml", *overrides)
        self.wait_for_starts()

    def wait_for_starts(self):
        wait_until(lambda: self.starts() == [1, 1])

    def write(self, name, *lines):
        (self.state / name).write_text("".join(f"{line}\n" for line in lines))

    def calls(self, containing=""):
        return [call for call in (self.state / "calls").read_text().splitlines() if containing in call]

    def starts(self):
        return [len(path.read_text().split()) for path in sorted(self.state.glob("starts-*"))]

    def arguments(self, worker):
        """The working directory and the arguments of the worker's latest jaxrl."""
        return (self.state / f"arguments-{worker}").read_text().split("\0")[:-1]

    def environment(self, worker):
        """That of the worker's latest jaxrl."""
        return dict(
            entry.split("=", 1) for entry in (self.state / f"environment-{worker}").read_text().split("\0")[:-1]
        )

    def home(self, worker):
        return self.state / "workers" / str(worker)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

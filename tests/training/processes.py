"""The real command in processes of its own, alone or as the hosts of one run on the loopback interface."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

TIMEOUT = 300


@contextmanager
def hosts(config_path, *overrides, count=1, devices=1, each=None, joined=False, command=("-m", "jaxrl", "train")):
    """Starts `count` processes. `each` gives one more list of overrides for every one of them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    for number in range(count):
        section = (
            f"distributed={{coordinator_address: 'localhost:{port}', num_processes: {count}, process_id: {number}}}"
        )
        arguments = [*overrides, *(each[number] if each else []), *([section] if joined or count > 1 else [])]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        processes.append(
            subprocess.Popen(
                [sys.executable, *command, config_path, *arguments], env=environment, stderr=subprocess.PIPE, text=True
            )
        )
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(processes, *statuses):
    """Waits, checks the exit statuses, and returns what each process wrote to stderr."""
    errors = [process.communicate(timeout=TIMEOUT)[1] for process in processes]
    assert [process.returncode for process in processes] == list(statuses), "\n---\n".join(errors)
    assert not any("Traceback" in error for error in errors), "\n---\n".join(errors)
    return errors


def wait_until(condition, processes):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        time.sleep(0.004)


def logged_steps(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0

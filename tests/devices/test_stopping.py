"""However a run ends, its last finished step is saved. What hangs here hangs for good, so no test needs a clock."""

import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import jaxrl
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.training import job
from jaxrl.training.evaluation import evaluator
from jaxrl.training.step import Programs
from tests import tiny
from tests.training.processes import finish, hosts, wait_until
from tests.training.runs import assert_same_run, interrupted

pytestmark = pytest.mark.shares_programs

GRPO = "objective={name: grpo, num_generations: 2, max_completion_length: 2, rewards: length}"

# Runs the command with one thing hanging or failing on the last host, after a file has said so.
TROUBLED = """
import os, pathlib, signal, sys, time
import jax, jax.numpy as jnp
from jaxrl.cli.main import main
from jaxrl.devices import stopping
from jaxrl.inference.engine.programs import EnginePrograms, Stretch
from jaxrl.objectives.grpo.judge import Judge
from jaxrl.objectives.sampling.sampler import GroupSampler
from jaxrl.training import job, step

trouble, marker = sys.argv.pop(1), pathlib.Path(sys.argv.pop(1))

def hang(deaf):
    if jax.process_index() == jax.process_count() - 1:
        if deaf:  # As C code is, which never returns to Python.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        marker.touch()
        time.sleep(1e6)

def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: action(*args) or original(*args))

if trouble in ("reward", "deaf reward"):
    before(Judge, "score", lambda *args: args[3].state.global_step == 2 and hang(trouble != "reward"))
elif trouble == "download":
    before(job, "load_weights", lambda *_: hang(False))
elif trouble == "bug":
    before(step.Programs, "add_batch", lambda *args: args[-1] == 2 and jax.process_index() == 1 and 1 / 0)
elif trouble == "rollout":
    decode, draw, launch, numbers = EnginePrograms._decode, GroupSampler.draw, stopping.launch, []
    def endless(self, leaves, cache, slots, stretch):
        spun = jax.lax.while_loop(lambda x: (stretch.least_live < 0) & (x < 2), jnp.sin, 0.5)
        return decode(self, leaves, cache, slots, stretch._replace(steps=stretch.steps + (spun > 2)))
    EnginePrograms._decode = endless
    GroupSampler.draw = lambda *args, **options: numbers.append(args[3]) or draw(*args, **options)
    def noted(program, *args):
        if not (numbers[-1:] == [2] and args and isinstance(args[-1], Stretch)):
            return launch(program, *args)
        results = launch(program, *args[:-1], args[-1]._replace(least_live=args[-1].least_live * 0 - 1))
        marker.touch()
        return results
    stopping.launch = noted
main()
"""


def troubled(trouble, config_path, *overrides, count=1):
    command = "-c", TROUBLED, trouble, config_path.parent / "hanging", "train"
    return hosts(config_path, *overrides, f"mesh={{data: {count}, fsdp: 1}}", count=count, command=command)


def saved(tmp_path):
    return saved_steps(tmp_path / "run" / "checkpoints")


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "count"), [("deaf reward", 1), ("reward", 2), ("deaf reward", 2), ("rollout", 2)])
def test_term_and_hup_at_one_host_save_while_something_hangs(config_path, tmp_path, trouble, count):
    with troubled(trouble, config_path, GRPO, "train.log_every=5", count=count) as processes:
        wait_until((tmp_path / "hanging").exists, processes)
        processes[0].terminate()
        time.sleep(0.2)
        processes[0].send_signal(signal.SIGHUP)
        errors = finish(processes, *[143] * count)
    assert "Stopped, with step 2 saved" in errors[0]
    assert saved(tmp_path) == [line["step"] for line in tiny.read_metrics(tmp_path / "run")] == [2]


@pytest.mark.slow
def test_ctrl_c_ends_a_command_whose_reward_is_deaf_to_it(config_path, tmp_path):
    with troubled("deaf reward", config_path, GRPO) as processes:
        wait_until((tmp_path / "hanging").exists, processes)
        processes[0].send_signal(signal.SIGINT)
        finish(processes, 130)
    assert saved(tmp_path) == [2]


@pytest.mark.slow
def test_a_signal_at_one_host_ends_another_host_s_download(config_path, tmp_path):
    with troubled("download", config_path, count=2) as processes:
        wait_until((tmp_path / "hanging").exists, processes)
        processes[0].terminate()
        finish(processes, 143, 143)


@pytest.mark.slow
def test_a_bug_on_one_host_is_saved_by_all(config_path, tmp_path):
    with troubled("bug", config_path, count=2) as processes:
        leader, other = (process.communicate(timeout=300)[1] for process in processes)
    assert [process.returncode for process in processes] == [1, 1]
    assert "On host 1: ZeroDivisionError" in leader
    assert "Traceback" in other
    assert saved(tmp_path) == [2]


@pytest.mark.slow
def test_a_run_whose_terminal_is_gone_still_saves(config_path, tmp_path):
    with troubled("reward", config_path, GRPO) as (process,):
        wait_until((tmp_path / "hanging").exists, [process])
        process.stderr.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait(300) == 129
        process.stderr = None
    assert saved(tmp_path) == [2]


@pytest.mark.slow
def test_a_reward_may_print_to_a_pipe_that_has_closed(config_path, tmp_path):
    (tmp_path / "loud.py").write_text("def loud(prompts): return print(prompts, flush=True) or [0] * len(prompts)")
    settings = GRPO, f"objective.rewards={tmp_path / 'loud.py'}:loud", "train.steps=1"
    closing = "import os; read, write = os.pipe(); os.close(read); os.dup2(write, 1); import jaxrl.cli.main"
    with hosts(config_path, *settings, command=("-c", f"{closing}; jaxrl.cli.main.main()", "train")) as processes:
        finish(processes, 0)


def hang_after_a_signal(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()


def test_a_signal_ends_tokenising(configure, monkeypatch):
    monkeypatch.setattr(job.Splits, "read", hang_after_a_signal)
    with pytest.raises(SystemExit, match="143"):
        jaxrl.train(configure())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_an_evaluation_follows_the_checkpoint_gives_way_to_a_signal_and_is_made_up_for(configure, tmp_path):
    settings = f"data.eval={tmp_path / 'train.jsonl'}", "train.eval_every=2", "train.save_every=2"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"))
    score = evaluator.score_dataset

    def signalled(*arguments):
        wait_until(lambda: saved(tmp_path) == [2], [])
        os.kill(os.getpid(), signal.SIGTERM)
        return score(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "score_dataset", signalled)
        with pytest.raises(SystemExit, match="143"):
            jaxrl.train(configure(*settings))
    assert "eval/loss" not in tiny.read_metrics(tmp_path / "run")[-1]
    jaxrl.train(configure(*settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("error", [MemoryError(), SystemExit(0), signal.SIGUSR1])
def test_a_step_that_is_given_up_half_way_leaves_the_one_before_saved(configure, tmp_path, error):
    settings = "data.row_length=64", "train.log_every=1"
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'unbroken'}"))
    add_batch = Programs.add_batch

    def with_trouble(*arguments):
        def microbatches():
            yield arguments[4].microbatches[0]
            if isinstance(error, BaseException):
                raise error
            os.kill(os.getpid(), error)
            yield arguments[4].microbatches[0]

        batch = arguments[4]._replace(microbatches=microbatches()) if arguments[5] == 3 else arguments[4]
        return add_batch(*arguments[:4], batch, arguments[5])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Programs, "add_batch", with_trouble)
        with pytest.raises((MemoryError, SystemExit)):
            jaxrl.train(configure(*settings))
    assert saved(tmp_path) == [3]
    jaxrl.train(configure(*settings))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reward_may_end_its_forked_workers(configure):
    def judge(prompts):
        ready = get_context("fork").Event()
        (worker := get_context("fork").Process(target=lambda: ready.set() or time.sleep(60))).start()
        ready.wait()
        worker.terminate()
        worker.join()
        return [worker.exitcode] * len(prompts)

    assert jaxrl.train(configure(GRPO, "train.steps=2"), reward_funcs=judge).metrics["reward"] == -signal.SIGTERM


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_ends_while_its_reward_s_forked_workers_live_on(configure):
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        result = jaxrl.train(configure(GRPO, "train.steps=2"), reward_funcs=lambda prompts: pool.map(len, prompts))
        assert result.metrics["reward"] > 0


def test_a_hangup_that_is_ignored_stays_ignored(configure, monkeypatch):
    add_batch, before = Programs.add_batch, signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(Programs, "add_batch", lambda *x: os.kill(os.getpid(), signal.SIGHUP) or add_batch(*x))
    try:
        assert jaxrl.train(configure()).metrics["step"] == 5
    finally:
        signal.signal(signal.SIGHUP, before)


def test_the_clock_saves_too_and_does_not_push_out_the_steps_that_were_asked_for(configure, tmp_path, caplog):
    caplog.set_level("INFO", "jaxrl")
    settings = "train.steps=9", "train.save_every=3", "train.keep_checkpoints=3", "train.save_every_minutes=1e-9"
    interrupted(configure(*settings), after=8)
    assert all(f"Step {step} is saved." in caplog.text for step in range(1, 8))
    assert saved(tmp_path) == [3, 6, 8]

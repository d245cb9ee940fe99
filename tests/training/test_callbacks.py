import json
import os
import signal
import threading

import pytest

import jaxrl
from jaxrl import UserError
from jaxrl.runs.checkpoints import saved_steps
from tests import tiny
from tests.training.processes import finish, hosts
from tests.training.runs import assert_same_run

pytestmark = pytest.mark.shares_programs

PROMPTS = ["What is it?", "Why"]


def callback(**hooks):
    return type("Mine", (jaxrl.Callback,), {name: staticmethod(hook) for name, hook in hooks.items()})


def saved(tmp_path):
    return saved_steps(tmp_path / "run" / "checkpoints")


@pytest.fixture
def with_eval(tmp_path):
    return f"data.eval={tmp_path / 'train.jsonl'}"


def test_each_hook_is_called_in_order_with_what_the_run_folder_holds(configure, with_eval, tmp_path):
    events, lines = [], {}

    class Recorder(jaxrl.Callback):
        def on_start(self, run):
            events.append(("start", run.step, run.config, run.output_dir, run.is_world_process_zero))

        def on_log(self, run, metrics):
            events.append(("log", run.step))
            lines[run.step] = {"step": run.step} | metrics
            metrics.clear()

        def on_evaluate(self, run, metrics):
            events.append(("evaluate", run.step))
            lines[run.step] |= metrics

        def on_save(self, run):
            events.append(("save", run.step, max(saved(tmp_path))))

        def on_end(self, run):
            events.append(("end", run.step, (tmp_path / "run/model/model.safetensors").exists()))

    config = configure(with_eval, "train.log_every=2", "train.eval_every=3", "train.save_every=4")
    jaxrl.train(config, callbacks=[Recorder()])
    assert events == [
        ("start", 0, config, str(tmp_path / "run"), True),
        *[("log", 2), ("log", 3), ("evaluate", 3), ("log", 4), ("save", 4, 4)],
        *[("log", 5), ("save", 5, 5), ("evaluate", 5), ("end", 5, True)],
    ]
    assert list(lines.values()) == tiny.read_metrics(tmp_path / "run")
    jaxrl.train(config, callbacks=[Recorder])
    assert len(events) == 10


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["model.lora.rank=2"]])
def test_generating_uses_the_current_weights_and_leaves_the_run_as_it_was(configure, model_dir, tmp_path, overrides):
    settings = "optimizer.learning_rate=3e-2", *overrides
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'plain'}"))
    answers = []

    def answer(run, *_):
        answers.append(run.generate(PROMPTS, max_new_tokens=6))

    result = jaxrl.train(configure(*settings), callbacks=callback(on_start=answer, on_log=answer))
    models = (jaxrl.load_model(name, mesh={"fsdp": 1}) for name in (model_dir, result.model_dir))
    before, after = (jaxrl.generate(model, PROMPTS, max_new_tokens=6) for model in models)
    assert answers[0] == before != after == answers[-1]
    assert_same_run(tmp_path / "run", tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_log", "on_save", "on_evaluate"])
def test_a_stopped_run_is_a_finished_one_of_that_length(configure, with_eval, tmp_path, hook):
    settings = with_eval, "optimizer.schedule=constant"
    jaxrl.train(configure(*settings, "train.steps=2", f"output_dir={tmp_path / 'short'}"))
    interval = {"on_log": "log", "on_save": "save", "on_evaluate": "eval"}[hook]
    config, saves = configure(*settings, f"train.{interval}_every={1 if hook == 'on_log' else 2}"), []
    stopper = callback(**{hook: lambda run, *_: run.step == 2 and run.stop()})
    jaxrl.train(config, callbacks=[stopper, callback(on_save=lambda run: saves.append(run.step))])
    assert saves == saved(tmp_path) == [2]
    assert_same_run(tmp_path / "run", tmp_path / "short")
    (tmp_path / "run/model/model.safetensors").unlink()
    assert jaxrl.train(config).metrics["step"] == 2
    assert_same_run(tmp_path / "run", tmp_path / "short")


def test_a_stop_outlasts_a_failure_that_follows_it(configure):
    failing = callback(on_log=lambda run, _: run.step == 2 and run.stop(), on_end=lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(configure(), callbacks=[failing])
    assert jaxrl.train(configure()).metrics["step"] == 2


@pytest.mark.parametrize(
    ("hook", "made_up"), [("on_save", ["on_save", "on_evaluate"]), ("on_evaluate", ["on_evaluate"]), ("on_end", [])]
)
def test_a_resumed_run_calls_the_hooks_that_did_not_return_and_no_others(configure, with_eval, hook, made_up):
    config, calls = configure(with_eval, "train.steps=1"), []
    recorder = callback(on_save=lambda _: calls.append("on_save"), on_evaluate=lambda *_: calls.append("on_evaluate"))
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(config, callbacks=[recorder, callback(**{hook: lambda *_: 1 / 0})])
    calls.clear()
    jaxrl.train(config, callbacks=[recorder])
    assert calls == made_up


def test_a_stop_at_the_start_writes_the_starting_model(configure, model_dir, tmp_path):
    jaxrl.train(configure(), callbacks=[callback(on_start=lambda run: run.stop())])
    start, written = tiny.read_weights(model_dir), tiny.read_weights(tmp_path / "run/model")
    assert all((start[name] == written[name]).all() for name in start)


def hang_after_a_signal():
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "in the callback Mine.on_log"),
        (exit, UserError, r"call run\.stop"),
        (hang_after_a_signal, SystemExit, "143"),
    ],
)
def test_a_callback_that_fails_loses_no_step(configure, tmp_path, trouble, error, message):
    jaxrl.train(configure(f"output_dir={tmp_path / 'unbroken'}"))
    with pytest.raises(error, match=message):
        jaxrl.train(configure(), callbacks=[callback(on_log=lambda run, _: run.step == 3 and trouble())])
    assert saved(tmp_path) == [3]
    starts = []
    jaxrl.train(configure(), callbacks=[callback(on_start=lambda run: starts.append(run.step))])
    assert starts == [3]
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [("KeyError", 2), ("ConnectionError", 75)])
def test_the_command_names_the_line_on_which_a_callback_failed(command, config_path, tmp_path, error, status):
    (file := tmp_path / "mine.py").write_text(
        f"import jaxrl\nclass Mine(jaxrl.Callback):\n    def on_log(self, run, metrics): raise {error}()"
    )
    output = command("train", config_path, f"train.callbacks={file}:Mine", status=status).err
    assert f"The callback Mine.on_log raised {error}() ({file} line 3)" in output
    assert "Step 1 is saved" in output
    command("train", config_path)


async def later(run):
    pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (print, "print is not a jaxrl.Callback"),
        (callback(on_eval=print), "has on_eval, which nothing would call. Did you mean 'on_evaluate'"),
        (callback(on_step_end=print), "Use on_log"),
        ("mine.py:Mine", "name it in train.callbacks"),
        (callback(on_log=lambda run: None), r"Mine.on_log must take \(self, run, metrics\)"),
        (callback(on_end=later), "would never run"),
        (type("Mine", (jaxrl.Callback,), {"__init__": lambda self, size: None}), "It must need no arguments"),
    ],
)
def test_a_malformed_callback_is_refused_before_the_run_starts(configure, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure(), callbacks=[given])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "message"), [("Mine", "Write it as file.py:Class"), ("no.py:Mine", "no file no.py")])
def test_a_callback_that_a_config_misnames_is_refused(configure, name, message):
    with pytest.raises(UserError, match=message):
        jaxrl.train(configure(f"train.callbacks={name}"))


def test_a_run_cannot_be_used_outside_a_hook(configure):
    kept = []
    jaxrl.train(configure(), callbacks=[callback(on_start=kept.append)])
    with pytest.raises(UserError, match="only while a callback's method is running"):
        kept[0].generate(PROMPTS)


UNEVEN = """
import json, pathlib, jaxrl
class Uneven(jaxrl.Callback):
    def on_log(self, run, metrics):
        if run.is_world_process_zero:
            answers = run.generate(["What is it?", "Why"], max_new_tokens=6)
            pathlib.Path(run.output_dir, "answers.json").write_text(json.dumps(answers))
        elif run.step == 2 and not pathlib.Path(run.output_dir, "mended").exists():
            1 / 0
        elif run.step == 4:
            run.stop()
"""


@pytest.mark.slow
@pytest.mark.long
def test_one_host_alone_may_generate_fail_or_stop(config_path, tmp_path):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    settings = f"train.callbacks={tmp_path / 'uneven.py'}:Uneven", "mesh.fsdp=2"
    with hosts(config_path, *settings, count=2) as processes:
        leader, _ = finish(processes, 2, 2)
    assert "On host 1: The callback Uneven.on_log raised ZeroDivisionError" in leader
    assert saved(tmp_path) == [2]
    (tmp_path / "run/mended").touch()
    with hosts(config_path, *settings, count=2) as processes:
        finish(processes, 0, 0)
    assert max(saved(tmp_path)) == 4
    expected = jaxrl.generate(jaxrl.load_model(tmp_path / "run/model", mesh={"fsdp": 1}), PROMPTS, max_new_tokens=6)
    assert json.loads((tmp_path / "run/answers.json").read_text()) == expected

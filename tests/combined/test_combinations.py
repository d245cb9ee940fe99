"""Features in seeded combinations: each is refused before weights load, or trains, resumes and exports.

`JAXRL_COMBINATIONS` chooses the seeds, as in `0:300` or `7,40:44`. A failure's captured output has the whole draw.
"""

import gc
import os
import shutil
from pathlib import Path
from pprint import pprint

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxrl
from jaxrl.data.batching import widths
from jaxrl.hub.weights import loading
from jaxrl.training import geometry
from tests import shared_programs, tiny
from tests.combined import draws
from tests.training.runs import assert_same_run

# With shared programs, the resumed run does not trace the step again.
pytestmark = [pytest.mark.parity, pytest.mark.shares_programs, pytest.mark.filterwarnings("error:.*adapter keys")]
pytest.importorskip("torch")

from tests.combined import exports, inputs  # noqa: E402

# GRPO with images from a tool, KTO on experts, DPO on BART, XLNet with two widths, and two mistakes. A change to
# `draws.py` or to a list of families changes what they draw.
USUAL_SEEDS = "290,25,257,104,16,27"
STEPS, RATE = 3, 1e-3


def chosen_draws(*, refused):
    seeds = os.environ.get("JAXRL_COMBINATIONS") or USUAL_SEEDS
    parts = [list(map(int, part.split(":"))) for part in seeds.split(",")]
    drawn = [draws.draw(seed) for first, *stop in parts for seed in (range(first, *stop) if stop else [first])]
    return [pytest.param(x, id=f"{x.seed}-{x.name}-{x.family}") for x in drawn if bool(x.refusals()) == refused]


@pytest.fixture
def train(draw, tmp_path, monkeypatch):
    """Trains the draw into the folder that it is given."""
    pprint(draw, width=120, sort_dicts=False)
    monkeypatch.chdir(tmp_path)
    inputs.write_models(draw)
    if draw.has_two_widths:
        # No tiny model repays a second compilation.
        monkeypatch.setattr(geometry, "_WORTH_A_COMPILATION", 0)
        monkeypatch.setattr(widths, "MOST_WIDTHS", 2)
    config = {
        "model": draw.model | {"name": inputs.START},
        "objective": draw.objective,
        "data": draw.data,
        "optimizer": {"learning_rate": RATE},
        "train": draw.train | {"steps": STEPS, "save_every": 1},
        "mesh": draw.mesh,
    }
    yield lambda folder, **more: jaxrl.train(config | {"output_dir": folder}, **inputs.arguments(draw), **more)
    # Over hundreds of draws, what JAX keeps would use up the memory and the process's memory maps.
    shared_programs._programs.clear()
    jax.clear_caches()
    gc.collect()


@pytest.mark.parametrize("draw", chosen_draws(refused=True))
def test_a_mistake_is_refused_before_weights_load(draw, train, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "read_sharded", lambda *_: pytest.fail("Weights were loaded."))
    with pytest.raises(jaxrl.UserError, match="|".join(draw.refusals())):
        train(tmp_path / "run")


@pytest.mark.parametrize("draw", chosen_draws(refused=False))
def test_a_run_trains_resumes_and_exports(draw, train, tmp_path):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    train(unbroken, callbacks=[Watcher(copy_to=resumed)])
    assert_sound_metrics(draw, tiny.read_metrics(unbroken))
    assert_the_right_weights_moved(draw, unbroken / "model")

    train(resumed, callbacks=[watcher := Watcher()])
    assert watcher.steps == list(range(2, STEPS + 1))
    assert_same_run(resumed, unbroken)

    exports.assert_peers_agree(draw, unbroken)


class Watcher(jaxrl.Callback):
    """Notes the steps, and copies the run as a kill would leave it: with the second logged and only the first saved."""

    def __init__(self, copy_to=None):
        self.copy_to, self.steps = copy_to, []

    def on_save(self, run):
        """Makes each save whole before the next step."""

    def on_log(self, run, metrics):
        self.steps.append(run.step)
        if self.copy_to and run.step == 2:
            shutil.copytree(run.output_dir, self.copy_to)


def assert_sound_metrics(draw, lines):
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    assert np.isfinite([[line["loss"], line["grad_norm"]] for line in lines]).all()
    if draw.name == "grpo" and draw.model["dtype"] == "float32":
        assert lines[0]["sampling/sampling_logp_difference/max"] < 1e-3
    if draw.tool_result:
        assert lines[0]["tools/call_frequency"] > 0
        assert lines[0]["tools/failure_frequency"] == 0


def assert_the_right_weights_moved(draw, export):
    options = {"mesh": {"fsdp": 1}, "vision": True if draw.family in draws.VISION else None}
    before, after = (flatten_dict(jaxrl.load_model(x, **options).params) for x in (Path(inputs.START), export))
    # A reward model has another head.
    moves = {path: np.abs(np.subtract(after[path], before[path])).max() for path in before.keys() & after.keys()}
    # Adam moves a weight by about the rate in a step. A shard in the wrong place would differ by far more.
    assert 0 < max(moves.values()) < 10 * STEPS * RATE
    tower_moved = any(move for path, move in moves.items() if path[0] == "vision")
    assert tower_moved == (draw.sees_images and "freeze_vision" not in draw.model)

from pathlib import Path

import jax
import pytest

from jaxrl.devices import tuning
from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.training.job import Job
from tests.devices.chips import chips_of

VMEM = "xla_tpu_scoped_vmem_limit_kib"


@pytest.fixture(autouse=True)
def _the_pinned_compiler(monkeypatch):
    monkeypatch.setattr(tuning, "_installed_libtpu", lambda: tuning.TRIED_LIBTPU)
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)


def options_on(name):
    return tuning.step_options(make_mesh(MeshConfig(), chips_of(name)))


def test_the_options_are_for_the_pinned_compiler_and_for_v6e_alone(monkeypatch):
    assert f"libtpu=={tuning.TRIED_LIBTPU}" in (Path(__file__).parents[2] / "constraints-tpu.txt").read_text().split()
    assert [bool(options_on(name)) for name in ("v4-8", "v5e-4", "v5p-8", "v6e-4")] == [False, False, False, True]
    monkeypatch.setattr(tuning, "_installed_libtpu", lambda: "0.0.50")
    assert not options_on("v6e-4")


def test_an_option_that_the_user_has_set_is_left_alone(monkeypatch):
    before = options_on("v6e-4")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--another=1 --{VMEM}=32768")
    assert set(before) - set(options_on("v6e-4")) == {VMEM}


def test_a_step_keeps_its_exact_rounding_beside_them(configure, monkeypatch):
    job, given = Job(configure("mesh.fsdp=4"), chips_of("v6e-4")), {}
    monkeypatch.setattr(jax, "jit", lambda function, **options: given.update({function.__name__: options}))
    job.programs()
    assert given["_accumulate"]["compiler_options"] == options_on("v6e-4") | {"xla_allow_excess_precision": False}

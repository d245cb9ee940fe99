"""The large TPU recipes. Each takes minutes to compile, so only `make plans` runs these."""

import functools
from pathlib import Path

import pytest

from jaxrl.cli.reports import print_plan
from jaxrl.tools.plan.planner import plan
from jaxrl.training.config_file import load_config
from tests.tools.shapes import with_shapes

pytestmark = pytest.mark.large

RECIPES = Path(__file__).parents[2] / "configs" / "tpu"


@functools.cache
def plan_recipe(name, *overrides):
    result = plan(load_config(RECIPES / name, [*with_shapes(RECIPES / name), *overrides]), name.split(".")[-2])
    print_plan(result)
    return result


@pytest.mark.parametrize("name", sorted(path.name for path in RECIPES.glob("*.yaml")))
def test_a_recipe_fits_the_slice_in_its_name(name):
    assert plan_recipe(name).fits


def test_temporaries_grow_no_faster_than_the_length():
    name = "dpo-llama-8b.v5e-16.yaml"
    half = plan_recipe(name, "data.max_length=2048", "data.row_length=3072", "data.eval=null")
    double = plan_recipe(name, "data.max_length=8192", "data.row_length=12288", "data.eval=null")
    sizes = [result.hbm_bytes["temporaries"] for result in (half, plan_recipe(name), double)]
    assert sizes[1] <= 2.2 * sizes[0]
    assert sizes[2] <= 2.2 * sizes[1]

"""All of a plan but the TPU compiler's part: the hosts, the advice and the search."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial, partialmethod
from pathlib import Path

import jax
import pytest

from jaxrl.cli.reports import print_plan
from jaxrl.devices.slices import gib, parse_slice
from jaxrl.devices.tpu_compiler import Compiled
from jaxrl.tools.plan import blueprint as blueprints
from jaxrl.tools.plan import host_plan
from jaxrl.tools.plan import planner as planning
from jaxrl.tools.plan.advice import leaner_settings
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.tools.plan.planner import plan
from jaxrl.training.config_file import load_config
from tests import tiny, tiny_vision
from tests.devices.chips import chips_of
from tests.tools.shapes import with_shapes

RECIPES = Path(__file__).parents[2] / "configs" / "tpu"
GIB = 2**30
FLAN, XLNET = "seq2seq-flan-t5-xl.v5e-8", "plm-xlnet-large.v5e-16"
GRPO = "grpo-gsm8k-llama-8b.v6e-16"
QWEN_EXPERTS, QWEN_RECURRENT = "dpo-qwen3-30b-a3b.v5p-32", "grpo-gsm8k-qwen3.5-9b.v6e-16"
GEMMA4, GPT_OSS = "sft-gemma4-e4b.v6e-8", "sft-lora-gpt-oss-20b.v5e-8"
QWEN_VISION, GEMMA_VISION = "dpo-qwen3-vl-8b.v6e-16", "grpo-gemma3-4b-vision.v6e-8"
KTO = "kto-qwen3-4b.v6e-8"
REWARD = "reward-qwen3-4b.v5e-8"
DISTILL = "distill-llama-70b-to-8b.v6e-32"
LONG_COMPLETIONS = "objective.num_generations=16", "objective.max_completion_length=16384", "data.row_length=null"


def recipe(name, *overrides):
    path = RECIPES / f"{name}.yaml"
    return load_config(path, [*with_shapes(path), *overrides])


def in_bfloat16(pretrained):
    return 2 * pretrained.plain_model().parameter_count


@pytest.fixture
def plan_recipe(monkeypatch):
    """With a compiler by which a step takes `row_gib` for each row of a chip, and generating takes its cache."""

    def plan_recipe(name, *overrides, tpu=None, row_gib=0, fit=False):
        def lowered(blueprint):
            state = sum(blueprint.resident().values())
            kept = {"full": 1, "keep_attention": 2}.get(blueprint.job.model.remat, 8)
            yield "accumulate", kept * row_gib * GIB * blueprint.microbatch_size, state
            if blueprint.feed.samples:
                yield "sample", blueprint.cache_bytes, state

        monkeypatch.setattr(blueprints, "slice_devices", lambda tpu: chips_of(tpu.name))
        monkeypatch.setattr(Blueprint, "lowered", lowered)
        monkeypatch.setattr(planning, "compile_program", lambda peak: Compiled(peak, ""))
        return plan(recipe(name, *overrides), tpu or name.split(".")[-1], fit=fit)

    return plan_recipe


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_a_recipe_fits_its_hosts_and_its_mesh(plan_recipe, monkeypatch, name):
    monkeypatch.setattr(host_plan, "_bytes_on_the_hub", in_bfloat16)
    result = plan_recipe(name)
    assert result.host.fits
    assert not result.warnings


def test_a_download_counts_every_model_that_is_small_enough_to_be_cached(plan_recipe, monkeypatch):
    def download(*gibs):
        sizes = iter(gibs)
        monkeypatch.setattr(host_plan, "_bytes_on_the_hub", lambda pretrained: next(sizes) * GIB)
        return plan_recipe(DISTILL).host.disk_bytes["download"] / GIB

    assert download(2, 6) == 8
    assert download(2, 130) == 2


def test_loading_is_sized_for_a_teacher_that_is_larger_than_the_student(plan_recipe):
    # The largest weight of 70B has 80 layers of 28,672 by 8,192, over 8 hosts. The student's is a tenth of that.
    assert plan_recipe(DISTILL).host.memory_bytes["loading"] > 80 * 28_672 * 8192 * 4 / 8


@pytest.mark.parametrize("objective", ["{name: dpo}", "{name: grpo, max_completion_length: 8, rewards: length}"])
def test_where_the_limits_leave_images_out_the_data_sizes_the_plan(plan_recipe, tmp_path, objective):
    """However large an image the processor would take, and however many a record has."""
    model = tiny_vision.write_newer_description(tmp_path / "model", "qwen3_vl")
    settings = json.loads((model / "config.json").read_text())
    settings["text_config"]["max_position_embeddings"] = 2**20
    (model / "config.json").write_text(json.dumps(settings))

    def planned(images, max_pixels):
        record = tiny_vision.pair([tiny_vision.data_url(tiny_vision.noise(48, 48))] * images)
        path = tiny.write_lines(tmp_path / f"{images}.jsonl", [record])
        data = f"data={{train: {path}, max_length: 256, image_length_mode: text_only}}"
        limit = f"data.processor_kwargs.max_pixels={max_pixels}"
        return plan_recipe(QWEN_VISION, f"model.name={model}", f"objective={objective}", data, limit, tpu="v5e-1")

    small, large = planned(1, 2**12), planned(1, 2**20)
    assert (large.row_length, large.kv_cache_bytes) == (small.row_length, small.kv_cache_bytes)
    # A token is 8 by 8 pixels, so each image has 36.
    assert planned(48, 2**12).row_length > 48 * 36


def test_a_program_that_the_compiler_refuses_below_the_limit_is_not_said_to_need_less(plan_recipe, capsys):
    print_plan(replace(plan_recipe(FLAN), fits=False))
    assert "It does not fit: the compiler ran out of memory" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [QWEN_EXPERTS, QWEN_RECURRENT, GEMMA4, GPT_OSS, QWEN_VISION, GEMMA_VISION, REWARD, KTO, DISTILL]
)
def test_a_recipe_that_the_compiler_has_not_seen_lowers_and_leaves_half_a_chip_free(monkeypatch, name):
    monkeypatch.setattr(blueprints, "slice_devices", lambda tpu: chips_of(tpu.name))
    monkeypatch.setattr(jax.stages.Traced, "lower", partialmethod(jax.stages.Traced.lower, lowering_platforms=("tpu",)))
    blueprint = Blueprint(recipe(name), parse_slice(name.split(".")[-1]))
    texts = {program: lowered.as_text() for program, lowered, _ in blueprint.lowered()}
    assert "blockwise_attention_dkv" in texts["accumulate"]
    assert ("@gmm" in texts["accumulate"]) == (name in (QWEN_EXPERTS, GPT_OSS))
    assert ("sample" in texts) == name.startswith(("grpo", "distill"))
    # Decoding holds two more copies of the recurrent states.
    assert sum(blueprint.resident().values()) + 3 * blueprint.cache_bytes < blueprint.tpu.chip.usable_hbm_bytes / 2


@pytest.mark.parametrize("mesh", ["{data: 2, expert: 4}", "{data: 2, fsdp: 2, expert: -1}"])
def test_advice_and_search_keep_the_axis_of_experts(plan_recipe, mesh):
    # The state takes 64 of a chip's 96 GiB in two replicas, and 32 in one.
    search = partial(plan_recipe, QWEN_EXPERTS, row_gib=40)
    advised = re.findall(r"mesh\.\w+=\d+", search(f"mesh={mesh}").advice[0])
    for found in (search(f"mesh={mesh}", *advised), search(f"mesh={mesh}", fit=True)):
        assert (found.fits, found.mesh) == (True, {"data": 1, "fsdp": 4, "expert": 4, "tensor": 1})


def test_a_search_tries_experts_and_then_trades_them_for_tensor(monkeypatch):
    monkeypatch.setattr(blueprints, "slice_devices", lambda tpu: chips_of(tpu.name))
    config = recipe(GPT_OSS, "mesh.expert=1")
    tried = [load_config(config, each).mesh for each in leaner_settings(Blueprint(config, parse_slice("v5e-8")))]
    assert [(mesh.fsdp, mesh.expert, mesh.tensor) for mesh in tried] == [(1, 8, 1), (1, 4, 2), (1, 2, 4), (1, 1, 8)]


def test_the_cache_counts_recurrent_states_and_the_advice_gives_its_true_size(plan_recipe):
    refused = plan_recipe(QWEN_RECURRENT, "train.batch_size=512", tpu="v5e-16")
    # Each of 4,096 completions has 24 layers of 32 heads of 128 by 128 in float32, over 16 chips.
    assert refused.kv_cache_bytes > 4096 * 24 * 32 * 128 * 128 * 4 / 16
    size, setting = re.search(r"to (.* GiB): (\S+)\.", refused.advice[0]).groups()
    found = plan_recipe(QWEN_RECURRENT, "train.batch_size=512", setting, tpu="v5e-16")
    assert (found.fits, gib(found.kv_cache_bytes)) == (True, size)


def test_a_generation_alone_finds_the_smallest_slice_that_fits(plan_recipe):
    # 8.03B weights take 18 bytes each, with their moments, gradient and reference: 16.8 GiB a chip on 8, 8.4 on 16.
    name = "dpo-llama-8b.v5e-16"
    assert plan_recipe(name, tpu="v5e", row_gib=7).tpu == "v5litepod-16"
    assert plan_recipe(name, tpu="v5e", row_gib=8).tpu == "v5litepod-32"
    found = plan_recipe(name, "mesh.data=2", tpu="v6e", row_gib=4)
    assert (found.tpu, found.mesh, found.fits) == ("v6e-8", {"data": 1, "fsdp": 8, "tensor": 1}, True)
    hopeless = plan_recipe(name, tpu="v5e", row_gib=16)
    assert (hopeless.fits, hopeless.advice[0]) == (False, "A larger slice would free little more.")


def test_a_search_keeps_attention_if_there_is_room_for_it(plan_recipe):
    # The state takes 15 of a chip's 31 GiB.
    search = partial(plan_recipe, "sft-llama-8b.v6e-8", "train.remat=elementwise")
    assert search(row_gib=6, fit=True).overrides == ["train.remat=keep_attention"]
    assert search(row_gib=10, fit=True).overrides == ["train.remat=full"]
    assert re.search("train.remat=keep_attention.*train.remat=full", search(row_gib=6).advice[0])


def test_data_that_is_there_gives_the_useful_slots_and_the_least_time(plan_recipe, model_dir, tmp_path, capsys):
    # With BOS and two EOS, a pair is 128 tokens: one to a chip, on a quarter of the chips.
    rows = [{"prompt": "x" * 123, "chosen": "c", "rejected": "d"}] * 64
    settings = f"model.name={model_dir}", "data={max_length: 128}", "train={batch_size: 4, epochs: 2}"
    found = plan_recipe("dpo-llama-8b.v5e-16", *settings, f"data.train={tiny.write_lines(tmp_path / 'a.jsonl', rows)}")
    assert (found.data.row_widths, found.data.useful_slot_share, found.data.steps) == ([128], 0.25, 32)
    # Four passes of 2 FLOPs for each weight and token, give or take attention and the output head.
    assert 0.3 < found.data.least_seconds / (8 * found.parameters * 128 * 128 / (16 * 197e12)) < 2
    print_plan(found)
    assert re.search(r"25% of their slots.*train.batch_size=16", capsys.readouterr().out, re.DOTALL)
    assert plan_recipe("dpo-llama-8b.v5e-16", *settings, f"data.train={tmp_path / 'none.jsonl'}").data is None


def test_local_checkpoints_that_would_fill_the_disk_are_reported(plan_recipe, capsys):
    result = plan_recipe(FLAN, "output_dir=runs/flan")
    # 2.85B weights and their two moments in float32, twice kept and once being written.
    assert result.host.peak_disk_bytes == pytest.approx(3 * 12 * 2.85e9, rel=0.001)
    assert result.host.memory_bytes["saving"] == pytest.approx(12 * 2.85e9, rel=0.001)
    assert (result.fits, result.host.fits, result.host.memory_limit_bytes) == (True, False, 384 * GIB)
    print_plan(result)
    assert re.search(r"Local checkpoints would not fit.*gs://.*train.keep_checkpoints=1\.", capsys.readouterr().out)
    assert not plan_recipe(FLAN, "output_dir=runs/flan", "train.keep_checkpoints=1").warnings


def test_a_pod_needs_a_shared_folder_and_each_host_saves_its_own_shards(plan_recipe):
    result = plan_recipe("dpo-llama-70b.v5p-64", "output_dir=runs/70b")
    assert result.host.memory_bytes["saving"] == pytest.approx(12 * 70.55e9 / 8, rel=0.001)
    assert result.warnings == ["The 8 hosts of v5p-64 need an output_dir that they all see. Give a gs:// path."]


def test_a_checkpoint_that_outgrows_a_host_is_reported(plan_recipe):
    (warning,) = plan_recipe("dpo-llama-70b.v5p-64", tpu="v5e-16").warnings
    assert re.match(r"Saving takes 197.\d+ GiB of a host's 192.00 GiB", warning)


def test_weights_that_stay_whole_are_reported(plan_recipe):
    (warning,) = plan_recipe("grpo-gsm8k-gemma3-1b.v5e-4", tpu="v5e-256").warnings
    assert "cannot split embed_tokens.weight" in warning


@pytest.mark.parametrize("name", [FLAN, XLNET])
def test_a_default_microbatch_is_made_smaller_and_the_advice_names_keys_that_are_read(plan_recipe, name):
    refused = plan_recipe(name, "train.microbatch_size=null", row_gib=8)
    assert not refused.fits
    advice = " ".join(refused.advice)
    assert "train.microbatch_size=1" in advice
    keys = re.findall(r"\bdata\.\w+", advice)
    assert keys
    # A key that the objective does not read would be refused.
    plan_recipe(name, *(f"{key}={768 if name == XLNET else 200}" for key in keys))
    found = plan_recipe(name, "train.microbatch_size=null", row_gib=8, fit=True)
    assert (found.fits, found.overrides) == (True, ["train.microbatch_size=1"])


@pytest.mark.parametrize("batch_size", [16, 64])
def test_long_completions_take_a_quarter_of_a_chip_by_default(plan_recipe, batch_size):
    result = plan_recipe(GRPO, *LONG_COMPLETIONS, f"train.batch_size={batch_size}")
    assert result.fits
    assert result.kv_cache_bytes == pytest.approx(result.hbm_limit_bytes / 4, rel=0.01)


def test_the_advice_for_a_cache_that_outgrows_a_chip_shrinks_it(plan_recipe):
    overrides = *LONG_COMPLETIONS, f"objective.kv_cache_tokens={2**22}"
    refused = plan_recipe(GRPO, *overrides)
    # Keys and values in bfloat16, for 32 layers of 8 heads of 128, over 16 chips.
    assert refused.kv_cache_bytes == 2**22 * 2 * 2 * 32 * 8 * 128 // 16
    assert plan_recipe(GRPO, *overrides, *re.findall(r"objective\S+=\d+", refused.advice[0])).fits
    found = plan_recipe(GRPO, *overrides, fit=True)
    assert (found.fits, found.kv_cache_bytes) == (True, refused.kv_cache_bytes // 2)


def test_the_command_plans_with_the_cpu_compiler_and_reads_no_weights(command, config_path, tmp_path, monkeypatch):
    monkeypatch.setattr(blueprints, "slice_devices", lambda tpu: jax.devices()[: tpu.chips])
    (tmp_path / "config.json").write_text((Path(load_config(config_path).model.name) / "config.json").read_text())
    output = command("plan", config_path, "--tpu", "v5e-1", "--json", f"model.name={tmp_path}", "objective.name=sft")
    report = json.loads(output.out)
    assert report["fits"]
    assert set(report["program_peak_bytes"]) == {"accumulate", "update"}
    assert report["host"]["disk_bytes"]["export"] == 4 * report["parameters"]


BESIDE_A_JOB = """
import importlib.util, json, os
import jax
from jax.experimental import topologies
from jaxrl.cli.main import main

def load_libtpu(*_, **__):
    state = {"backend": jax.default_backend(), "joined": jax.distributed.is_initialized()}
    print(json.dumps(state | dict(os.environ)), flush=True)
    os._exit(0)

find_spec = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: name == "libtpu" or find_spec(name, *rest)
topologies.get_topology_desc = load_libtpu
main()
"""


def test_planning_on_a_worker_starts_no_tpu_joins_no_one_and_skips_the_lock(config_path):
    worker = {"JAX_PLATFORMS": "tpu", "TPU_WORKER_ID": "3", "TPU_RUNTIME_METRICS_PORTS": "8431"}
    section = "distributed={coordinator_address: 'localhost:1', num_processes: 1, process_id: 0}"
    arguments = [sys.executable, "-c", BESIDE_A_JOB, "plan", config_path, "--tpu", "v6e-16", section]
    seen = json.loads(subprocess.run(arguments, env=os.environ | worker, capture_output=True, check=True).stdout)
    assert (seen["backend"], seen["joined"], seen["ALLOW_MULTIPLE_LIBTPU_LOAD"]) == ("cpu", False, "1")
    assert not {"TPU_WORKER_ID", "TPU_RUNTIME_METRICS_PORTS"} & set(seen)

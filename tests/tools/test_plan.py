import json
import math
import re

import jax
import pytest

from jaxrl import UserError
from jaxrl.cli.main import main
from jaxrl.cli.reports import print_plan
from jaxrl.devices import tpu_compiler
from jaxrl.devices.slices import parse_slice
from jaxrl.devices.tpu_compiler import collectives
from jaxrl.tools.plan import planner as planning
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.tools.plan.planner import plan
from jaxrl.training.config_file import dump_config, load_config
from tests import tiny_vision

SHAPE = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SHAPE |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
PARAMETERS = 2 * 2048 * 256 + 2 * 256 * (2 * 512 + 2 * 256 + 3 * 512 + 2) + 256


@pytest.fixture
def shaped(tmp_path):
    """A config whose model folder holds nothing but `config.json`, and whose data does not exist."""

    def shaped(*overrides, **shape):
        (tmp_path / "config.json").write_text(json.dumps(SHAPE | shape))
        settings = {
            "model": {"name": tmp_path},
            "objective": {"name": "dpo"},
            "data": {"train": "-", "max_length": 300},
        }
        return load_config(settings, overrides)

    return shaped


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("tpu", "objective"),
    [
        *[("v4-8", "dpo"), ("v5e-4", "dpo"), ("v5p-8", "sft"), ("v6e-4", "sft")],
        *(pytest.param(tpu, "sft", marks=pytest.mark.large) for tpu in ("v4-8", "v5e-4")),
        *(pytest.param(tpu, "dpo", marks=pytest.mark.large) for tpu in ("v5p-8", "v6e-4")),
    ],
)
def test_the_step_compiles_with_the_kernel_and_with_sharded_state(shaped, tpu, objective):
    tensor = 2 if tpu in ("v4-8", "v6e-4") else 1
    blueprint = Blueprint(shaped(f"objective.name={objective}", f"mesh.tensor={tensor}"), parse_slice(tpu))
    accumulate, update = (lowered.compile() for _, lowered, _ in blueprint.lowered())
    text = accumulate.as_text()

    assert blueprint.shape.length == 640
    for name in ("forward", "dq", "dkv"):
        assert re.search(rf"blockwise_attention_{name}.*tpu_custom_call", text)
    assert not re.search(r"\[[\d,]*(640,640|640,2048)[\d,]*\]", text), "a length x length or length x vocabulary array"
    # Weights, two moments and the gradient, in float32, over four chips.
    assert update.memory_analysis().argument_size_in_bytes == pytest.approx(4 * 4 * PARAMETERS / 4, rel=0.03)
    for state in (accumulate.input_shardings[0][1], update.input_shardings[0][0], update.output_shardings[0]):
        leaves = zip(jax.tree.leaves(blueprint.programs.abstract_state), jax.tree.leaves(state), strict=True)
        matrices = [(x.shape, sharding) for x, sharding in leaves if x.size > 1000]
        assert len(matrices) == 3 * 9
        assert all(4 * math.prod(sharding.shard_shape(shape)) == math.prod(shape) for shape, sharding in matrices)
    assert not [array for array in collectives(text)["all-gather"] if re.match(r"f32\[.*(256|512),(256|512)", array)]


@pytest.mark.tpu_compiler
def test_the_command_reports_every_program_as_json(shaped, tmp_path, capsys):
    config = shaped("data.eval=-", "objective.precompute_ref_log_probs=true", "objective.layout=concatenated")
    (tmp_path / "c.yaml").write_text(dump_config(config))
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(tmp_path / "c.yaml"), "--tpu", "v5e-4", "--json", "train.batch_size=4"])
    report = json.loads(capsys.readouterr().out)
    assert (report["fits"], report["parameters"], report["row_length"]) == (True, PARAMETERS, 384)
    assert set(report["program_peak_bytes"]) == {"accumulate", "update", "evaluate", "reference"}
    assert sum(report["hbm_bytes"].values()) == report["peak_hbm_bytes"]
    assert report["hbm_bytes"]["weights"] == pytest.approx(PARAMETERS, rel=0.01)
    assert report["hbm_bytes"]["reference"] == 0
    # Six FLOPs for each weight and token, give or take attention and the embedding.
    assert report["model_flops_per_step"] == pytest.approx(6 * PARAMETERS * 8 * 300, rel=0.25)


@pytest.mark.tpu_compiler
def test_a_run_that_does_not_fit_gets_advice_and_a_search_finds_overrides(shaped, capsys):
    config = shaped("objective.name=sft", "train.remat=none", num_hidden_layers=3000)
    config = load_config(config, ["mesh.data=4", "mesh.fsdp=1"])
    print_plan(refused := plan(config, "v5e-4"))
    assert not refused.fits
    assert refused.peak_hbm_bytes > refused.hbm_limit_bytes
    assert re.search(r"(?s)It does not fit.*mesh.data=1.*adafactor.*--tpu v5litepod-", capsys.readouterr().out)

    print_plan(found := plan(config, "v5e-4", fit=True))
    assert found.overrides == ["mesh.data=1", "mesh.fsdp=4", "mesh.tensor=1", f"train.remat={found.remat}"]
    assert found.remat in ("keep_attention", "full")
    assert " ".join(found.overrides) in capsys.readouterr().out


@pytest.mark.tpu_compiler
def test_grpo_compiles_with_its_weights_at_rest_and_its_kv_cache_counted(shaped, monkeypatch):
    limits = "objective.max_completion_length=100", "objective.num_generations=4", "data.max_prompt_length=200"
    programs, compile_program = [], planning.compile_program
    monkeypatch.setattr(planning, "compile_program", lambda x: programs.append(compile_program(x)) or programs[-1])
    result = plan(shaped("objective.name=grpo", "objective.beta=0.1", *limits), "v5e-4")
    # The loop over tokens gathers no weights: no more than its 32 tokens.
    gathered = [math.prod(json.loads(x[x.index("[") :])) for x in collectives(programs[-1].text)["all-gather"]]
    assert max(gathered) <= 32 * SHAPE["intermediate_size"]
    assert result.fits
    assert {"sample_prefill", "sample_store", "sample"} < set(result.program_peak_bytes)
    # Keys and values in bfloat16, for 2 layers and 2 heads of 128, over 4 chips. A page has 256 tokens, and holds one
    # of the 8 prompts or of their 32 completions.
    assert result.kv_cache_bytes == 2 * 2 * 2 * 2 * 128 * 256 * (8 + 32) // 4
    assert result.program_peak_bytes["sample"] > sum(result.hbm_bytes[x] for x in ("weights", "optimizer", "gradients"))


def test_without_the_compiler_the_message_names_the_extra(shaped, monkeypatch):
    monkeypatch.setattr(tpu_compiler.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="tpu extra"):
        plan(shaped(), "v5e-4")


def test_collectives_are_read_from_a_compiled_program():
    text = """%all-reduce-scatter.1 (a: bf16[8,4]) -> bf16[2,4] {
  %x = bf16[8,4]{1,0} all-reduce(%a), channel_id=1
}
ENTRY %main () -> f32[] {
  %y = bf16[4]{0} all-gather(%b)
  %z = bf16[16,4]{1,0} all-gather(%c)
  %w = f32[] all-reduce(%d)
}"""
    expected = {"all-gather": ["bf16[16,4]", "bf16[4]"], "all-reduce": ["f32[]"], "reduce-scatter": ["bf16[8,4]"]}
    assert collectives(text) == expected


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("family", "overrides", "programs"),
    [
        ("llava_next", ["mesh.tensor=2"], set()),
        (
            "idefics3",
            ["objective.name=grpo", "model.freeze_vision=true", "model.lora.rank=8"],
            {"see", "gather", "sample_weights", "sample_prefill", "sample_store", "sample"},
        ),
    ],
)
def test_steps_with_images_compile_from_the_config_alone(shaped, tmp_path, family, overrides, programs):
    config = shaped(*overrides)
    settings = tiny_vision.settings_of(family, tile=128, patch=8)[0] | {"text_config": SHAPE}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    result = plan(config, "v5e-4")
    assert result.fits
    assert set(result.program_peak_bytes) == {"accumulate", "update"} | programs
    assert ("images" in result.hbm_bytes) == bool(programs)

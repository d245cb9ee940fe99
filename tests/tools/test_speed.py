import re

import jax
import pytest
from jax.sharding import Mesh

from jaxrl.errors import RunError
from jaxrl.tools.speed import table, timing
from jaxrl.tools.speed.attention import Kernels
from jaxrl.tools.speed.model import RandomModel, Throughput
from jaxrl.tools.speed.table import speed_table
from jaxrl.tools.speed.workload import Workload, choose_workload
from tests.devices.chips import chips_of, lower_for_tpu
from tests.training.processes import finish, hosts

TINY = Workload(128, 128, layers=1, kv_heads=1, vocabulary=256, row_length=64, prompts=1, completions=2, new_tokens=4)

ON_A_HOST = f"""
import sys
from jaxrl.training.config_file import load_config
from jaxrl.devices.runtime import start_runtime
from jaxrl.tools.speed import timing
from jaxrl.tools.speed.table import speed_table
from jaxrl.tools.speed.workload import Workload

timing._MOST_CALLS = 2
start_runtime(load_config(sys.argv[1], sys.argv[2:]).distributed)
print(*speed_table({TINY}), sep="\\n", file=sys.stderr)
"""


def rows_of(lines):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    return {name: cells for name, *cells in rows[2:]}


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_measure_the_same_table(config_path):
    with hosts(config_path, count=2, command=("-c", ON_A_HOST)) as processes:
        first, second = finish(processes, 0, 0)
    rows = rows_of(first.splitlines())
    assert rows == rows_of(second.splitlines())
    assert "2 x cpu on 2 hosts" in first
    assert f"jax {jax.__version__}" in first
    assert list(rows) == ["bfloat16 against float32", "decoding", "SFT step", "DPO step"]

    # A rounding to 8 bits, of logits that are a few tenths.
    assert 1e-5 < float(re.search(r"by (\S+) on average", rows["bfloat16 against float32"][-1])[1]) < 1e-2
    assert "for 4 sequences" in rows["decoding"][-1]
    # Two devices fill two rows of 64 each. A pair's prompt is half of it, and counts twice.
    for name, tokens in {"SFT step": 256, "DPO step": 384}.items():
        rate, mfu, peak, note = rows[name]
        assert float(rate.replace(",", "")) * float(note.split()[0]) == pytest.approx(tokens, rel=0.02)
        assert not mfu
        assert float(peak) > 0.05


def test_splash_agrees_with_our_kernel_and_a_failed_part_spares_the_others(monkeypatch):
    monkeypatch.setattr(RandomModel, "compile", lambda _: None)
    monkeypatch.setattr(RandomModel, "params", property(lambda _: 1 / 0))
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    lines = []
    with pytest.raises(RunError, match="decoding: ZeroDivisionError"):
        lines.extend(speed_table(TINY, Kernels(length=256, heads=2, kv_heads=1, interpret=True, calls=1)))
    rows = rows_of(lines)
    assert rows["decoding"][-1] == "FAILED: ZeroDivisionError"
    for name in ("attention, 1 x 256", "attention, 16 x 16"):
        assert float(re.fullmatch(r"ours \S+ ms, splash \S+ ms, (\S+)% apart", rows[name][-1])[1]) < 1


def test_no_part_starts_once_the_time_is_spent(monkeypatch):
    monkeypatch.setattr(RandomModel, "compile", lambda _: None)
    monkeypatch.setattr(table, "_LAST_START_SECONDS", 0)
    assert {cells[-1] for cells in rows_of(speed_table(TINY)).values()} == {"left out, to end in time"}


def test_mfu_is_a_share_of_the_peak_of_all_chips(monkeypatch):
    chips = chips_of("v5e-4")
    monkeypatch.setattr(jax, "devices", lambda: chips)
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert table._rates(Throughput(2.0, 5000, 4 * 197 * 10**12, 3 * 2**30)) == ["2,500", "50.0%", "3.00"]


# The published sizes of Llama 3.1 8B, and of Llama 3.2 3B and 1B.
@pytest.mark.parametrize(
    ("names", "billions"),
    [
        (["v4-16", "v5e-16", "v5e-256", "v5p-8", "v5p-384", "v5p-12288", "v6e-8"], 8.03),
        (["v4-8", "v5e-8", "v6e-4"], 3.21),
        (["v5e-4"], 1.24),
        (["v5e-1", "v6e-1"], 0.37),
    ],
)
def test_the_model_suits_the_slice(names, billions):
    for name in names:
        assert choose_workload(chips_of(name)).parameters / 1e9 == pytest.approx(billions, abs=0.01), name


@pytest.mark.slow
def test_every_program_lowers_for_several_tpu_slices(tmp_path):
    chips = chips_of("v6e-8", slices=2)
    model = RandomModel(choose_workload(chips), tmp_path, chips)
    assert dict(model.mesh.shape) == {"data": 2, "fsdp": 8, "tensor": 1}
    assert model.model.parameter_count == 8_030_261_248
    for name, traced in model.traced():
        assert ("tpu_custom_call" in lower_for_tpu(traced)) == name.endswith(("accumulate", "prefill", "compare")), name


@pytest.mark.parametrize("name", ["v4-8", "v5e-1", "v5p-8", "v6e-1"])
def test_both_attention_kernels_lower_for_every_generation(name):
    kernels = Kernels()
    with jax.sharding.use_abstract_mesh(Mesh(chips_of(name)[:1], ["chip"]).abstract_mesh):
        shapes = [jax.ShapeDtypeStruct((1, 8192, heads, 128), "bfloat16") for heads in (32, 32, 8, 8)]
        shapes += [jax.ShapeDtypeStruct((1, 8192), "int32")] * 2
        ours, splash = (lower_for_tpu(program.trace(*shapes)) for program in kernels.programs)
    assert "blockwise_attention_dkv" in ours
    assert "splash_mha_dkv" in splash


def test_speed_takes_no_folder(command):
    assert "no effect" in command("selfcheck", "--speed", "--output-dir", "x", status=2).err

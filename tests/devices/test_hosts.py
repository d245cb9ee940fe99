import signal

import pytest

import jaxrl
from tests import tiny
from tests.training.processes import finish, hosts, logged_steps, wait_until
from tests.training.runs import assert_same_run, interrupted

pytestmark = pytest.mark.shares_programs


@pytest.mark.slow
@pytest.mark.long
def test_two_hosts_stop_together_and_end_as_one_process_does(config_path, configure, tmp_path):
    # Half of each batch would fill four rows and the other half one, if each host packed its own.
    long, short = (
        [x | {"prompt": "p" * 30} for x in tiny.text_pairs(4)],
        [x | {"prompt": "p", "rejected": "R"} for x in tiny.text_pairs(4)],
    )
    data = tiny.write_lines(tmp_path / "train.jsonl", long + short + short + long[:3])
    run, settings = (
        tmp_path / "run",
        ["train.steps=200", "train.batch_size=8", "data.shuffle=false", "data.row_length=64"],
    )
    settings += [f"data.eval={data}", "optimizer.learning_rate=1e-5", "objective.precompute_ref_log_probs=true"]
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}", f"train.cache_dir={tmp_path / 'cache'}"))

    for stop_by, mesh, statuses in [
        (signal.SIGTERM, "{fsdp: 4}", (143, 143)),
        (signal.SIGINT, "{fsdp: 1, tensor: 4}", (143, 130)),
    ]:
        start = logged_steps(run)
        with hosts(config_path, *settings, f"mesh={mesh}", count=2, devices=2) as processes:
            wait_until(lambda start=start: logged_steps(run) >= start + 3, processes)
            processes[1].send_signal(stop_by)
            leader, follower = finish(processes, *statuses)
        assert f"step {logged_steps(run)} saved" in leader
        assert "saved" not in follower

    jaxrl.train(configure(*settings))
    assert_same_run(run, tmp_path / "alone", tolerance=1e-4)


@pytest.mark.slow
def test_two_hosts_finish_and_export_a_run_that_one_process_began(config_path, configure, tmp_path):
    settings = (
        "objective.name=sft",
        f"data.train={tiny.write_lines(tmp_path / 'sft.jsonl', [{'text': x['prompt']} for x in tiny.text_pairs(9)])}",
    )
    jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}"))
    interrupted(configure(*settings), after=2)
    with hosts(config_path, *settings, "mesh={fsdp: 2, tensor: 2}", count=2, devices=2) as processes:
        finish(processes, 0, 0)
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output_dir={tmp_path}/elsewhere", "host 1 does not see what host 0 wrote"),
        ("model.name={tmp_path}/other", "Hosts 0 and 1 differ in the model"),
        ("model.name=/no/such/model", "there is no folder"),
    ],
)
def test_hosts_that_differ_are_all_refused_at_the_start(config_path, tmp_path, override, message):
    tiny.write_model(tmp_path / "other", seed=1)
    with hosts(config_path, "mesh.fsdp=2", count=2, each=[[], [override.format(tmp_path=tmp_path)]]) as processes:
        assert all(message in error for error in finish(processes, 2, 2))

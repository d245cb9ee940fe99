"""Each script in tpu/ but watch.sh, against the programs in stand_ins/."""

import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tpu.cloud import OPERANDS, STAND_INS, TPU, finish, needs_linux, wait_until

SCRIPTS = sorted(path.stem for path in TPU.glob("*.sh"))
TOKEN = "hf_not_a_real_token"

pytestmark = needs_linux


def test_shellcheck_finds_nothing():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent) or "shellcheck"
    subprocess.run([shellcheck, *TPU.rglob("*.sh"), *STAND_INS.iterdir()], check=True)


def test_the_users_side_avoids_what_bash_3_lacks():
    newer = re.compile(r"mapfile|readarray|BASHPID|(declare|local) -[Agn]|\[-\d\]|(,,|\^\^|@Q)\}|\|&|&>>|;;&|\[\[ -v ")
    assert [path.name for path in [*TPU.glob("*.sh"), *TPU.glob("lib/*.sh")] if newer.search(path.read_text())] == [
        "worker.sh"
    ]


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "check"])
def test_help_and_dry_run_call_nothing(cloud, script):
    assert cloud.run(script, "--help").startswith(f"Usage: {script}.sh NAME")
    output = cloud.run(script, *OPERANDS.get(script, []), "--dry-run", "--zone", "here", "--project=mine")
    commands = [line for line in output.splitlines() if line.startswith("gcloud ")]
    assert commands
    assert all(command.endswith(" --zone=here --project=mine") for command in commands)
    assert cloud.calls() == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("create", "TYPE is missing"),
        ("create v3-8", "not a TPU type"),
        ("create v5e-big", "not a TPU type"),
        ("create v5e-8 extra", "did not expect 'extra'"),
        ("create v5e-8 --spot=false", "takes no value"),
        ("create v5e-8 --runtime --dry-run", "--runtime needs a value"),
        ("create v5e-8 --zone", "--zone needs a value"),
        ("delete --spot", "no option --spot"),
        ("logs --lines many", "whole number"),
        ("setup --copy missing.jsonl", "no such file"),
        ("setup --copy ../cloud", "relative path"),
        ("setup --hf-token", "found no token"),
        ("setup --requirements missing.txt", "no such file"),
        ("setup --env MODE", "NAME=VALUE"),
        ("setup --secret UNSET", "has no value"),
        ("setup --secret WANDB_API_KEY", "wandb login"),
        ("launch missing.py", "no driver"),
        ("check missing.yaml", "no config file"),
        ("launch missing.yaml", "no config file"),
        ("launch dpo.yaml train.steps 5", "not an override"),
        ("watch v5e-8 dpo.yaml --copy missing.jsonl", "no such file"),
        ("watch v5e-8 dpo.yaml output_dir=runs/dpo", "output_dir=gs://"),
    ],
)
def test_a_mistake_is_refused_before_gcloud_is_called(cloud, command, message):
    assert message in cloud.run(*command.split(), status=2)
    assert cloud.calls() == []


def test_a_missing_zone_or_gcloud_is_explained(cloud, tools):
    cloud.env["PATH"] = str(tools)
    assert "gcloud is not on the PATH" in cloud.run("status", status=2)
    del cloud.env["CLOUDSDK_COMPUTE_ZONE"]
    assert "--zone" in cloud.run("status", status=2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("v4-8", "tpu-vm create pod --version=tpu-ubuntu2204-base --accelerator-type=v4-8"),
        ("v5e-16 --spot", "tpu-vm create pod --version=v2-alpha-tpuv5-lite --accelerator-type=v5litepod-16 --spot"),
        (
            "v5p-8 --create-flag --service-account=me",
            "tpu-vm create pod --version=v2-alpha-tpuv5 --accelerator-type=v5p-8 --service-account=me",
        ),
        ("v6e-1 --runtime mine", "tpu-vm create pod --version=mine --accelerator-type=v6e-1"),
        (
            "v6e-8 --queued --spot",
            "queued-resources create pod --node-id=pod --runtime-version=v2-alpha-tpuv6e "
            "--accelerator-type=v6e-8 --spot",
        ),
    ],
)
def test_create_waits_for_the_tpu_and_delete_leaves_nothing(cloud, arguments, expected):
    cloud.run("create", *arguments.split())
    assert cloud.calls(" create ") == [f"compute tpus {expected} --zone=test-zone"]
    assert "already exists in test-zone, and is READY" in cloud.run("create", "v4-8", status=2)
    cloud.run("delete")
    assert "no TPU or request" in cloud.run("delete", status=2)


def test_a_failed_request_is_reported(cloud):
    cloud.write("request-fails")
    assert "pod is FAILED" in cloud.run("create", "v4-8", "--queued", status=1)


def test_setup_installs_the_checkout_and_copies_files_to_every_worker(pod):
    (pod.cwd / "my data").mkdir()
    (pod.cwd / "my data/train.jsonl").symlink_to("../dpo.yaml")
    pod.run("setup", "--copy", "my data")
    for home in map(pod.home, (0, 1)):
        assert (home / "jaxrl-tpu/work/my data/train.jsonl").read_text() == (pod.cwd / "dpo.yaml").read_text()
        environment, *installs = (home / "uv-calls").read_text().splitlines()
        # A pinned uv's own build of a Python is always the same.
        assert re.search(r"--python 3\.\d+ .*\(managed\)", environment)
        assert len(installs) == 2
        for install in installs:
            assert "./source[tpu,wandb,trackio,mlflow]" in install
            assert "\njaxlib==" in (home / "jaxrl-tpu" / re.search(r"--constraint (\S+)", install)[1]).read_text()


@pytest.mark.parametrize("copied", ["data", "./data/", "."])
def test_a_second_setup_removes_what_the_user_deleted_and_keeps_what_a_run_wrote(pod, copied):
    def write(folder, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)

    work = pod.home(1) / "jaxrl-tpu/work"
    write(pod.cwd, "data/kept", "data/dele\nted", "data/old/a", "data/was-a-file", "data/was-a-folder/a", "other")
    pod.run("setup", "--copy", copied, "--copy", "other")
    write(work, "runs/dpo/metrics.jsonl", "data/written")
    shutil.rmtree(pod.cwd / "data")
    write(pod.cwd, "data/kept", "data/was-a-file/a", "data/was-a-folder")
    (pod.cwd / "data/kept").write_text("edited")
    pod.run("setup", "--copy", copied)
    found = {str(path.relative_to(work / "data")) for path in (work / "data").rglob("*")}
    assert found == {"kept", "was-a-file", "was-a-file/a", "was-a-folder", "written"}
    assert (work / "data/kept").read_text() == "edited"
    assert (work / "runs/dpo/metrics.jsonl").exists()
    assert (work / "other").exists()


@pytest.mark.parametrize("script", ["check", "setup", "watch"])
@pytest.mark.parametrize(
    ("copied", "target", "message"),
    [
        ("data", "gone", "--copy data: data/link is a symlink to gone, which leads to no file. Mend the link"),
        ("data/link", "gone", "data/link is a symlink to gone"),
        ("data", "..", "symlink that leads back"),
        ("data", "link", "symlink"),
    ],
)
def test_a_symlink_that_cannot_be_followed_is_named(cloud, script, copied, target, message):
    (cloud.cwd / "data").mkdir()
    (cloud.cwd / "data/link").symlink_to(target)
    assert message in cloud.run(script, *OPERANDS.get(script, []), "--copy", copied, status=2)
    assert cloud.calls() == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("watch v5e-8 train.py --hf-token hf_Typed", "--hf-token takes no value"),
        ("watch v5e-8 dpo.yaml --hf-token hf_Typed", "--hf-token takes no value"),
        ("watch --hf-token hf_Typed v5e-8 train.py", "--hf-token takes no value"),
        ("setup --hf-token hf_Typed", "--hf-token takes no value"),
        ("watch v5e-8 train.py --secret KEY sk-Typed", "never the value"),
        ("check dpo.yaml --secret KEY aTyped==", "never the value"),
        ("watch v5e-8 train.py --hf-token --spot hf_Typed", "arguments follow --"),
        ("launch train.py Typed", "arguments follow --"),
    ],
)
def test_a_secret_that_is_typed_after_its_option_goes_nowhere(cloud, command, message):
    (cloud.cwd / "train.py").touch()
    cloud.env |= {"HF_TOKEN": TOKEN, "KEY": "value"}
    output = cloud.run(*command.split(), status=2)
    assert message in output
    assert "Typed" not in output
    assert cloud.calls() == []


def test_a_config_and_its_overrides_may_follow_the_options_for_secrets(cloud):
    (cloud.cwd / "hf_model.yaml").touch()
    cloud.env |= {"HF_TOKEN": TOKEN, "KEY": "value"}
    cloud.run("check", "--hf-token", "hf_model.yaml", "--secret", "KEY", "output_dir=gs://b", "--hf-token", "a.b=")


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH"])
def test_the_token_travels_only_when_asked_and_only_in_a_private_file(pod, source):
    (pod.cwd / "token").write_text(TOKEN)
    pod.env[source] = TOKEN if source == "HF_TOKEN" else "token"
    assert "token" not in pod.run("setup", "--dry-run")
    shown = pod.run("setup", "--hf-token", "--dry-run") + pod.run("setup", "--hf-token")
    assert TOKEN not in shown + "".join(pod.calls())
    (copy,) = pod.home(1).rglob("token")
    assert copy == pod.home(1) / ".cache/huggingface/token"
    assert (copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == (TOKEN, 0o600)


def test_a_failed_setup_leaves_nothing_to_launch(pod):
    pod.write("install-fails")
    pod.run("setup", status=75)
    assert "Run setup.sh first" in pod.run("launch", "dpo.yaml", status=2)


def test_overrides_arrive_as_typed(pod):
    overrides = ["a=two  words ", 'b=it\'s "so"', "c=$HOME `id` $(id)", "d=[*, ~] & \\; é", "e=line\nbreak\n", "f="]
    pod.launch("0", *overrides)
    for worker in (0, 1):
        cwd, config, *received = pod.arguments(worker)
        assert (Path(cwd), received) == (pod.home(worker) / "jaxrl-tpu/work", overrides)
        assert Path(config).read_text() == (pod.cwd / "dpo.yaml").read_text()

    printed = shlex.split(pod.run("launch", "dpo.yaml", *overrides, "--dry-run"))
    assert shlex.split(printed[-2])[-len(overrides) :] == overrides


def test_a_run_outlives_its_connection_and_logs_follow_it_to_the_end(pod):
    pod.launch("train")
    assert pod.run("status") == "pod: READY\nworker 0: running\nworker 1: running\n"
    logs = pod.start("logs")
    assert "worker 1: step 1\n" in logs.stdout
    pod.write("finish")
    with logs:
        assert "worker 1: step 2\n" in logs.stdout
    assert pod.run("status").count("exited with status 0") == 2


def test_nothing_else_starts_while_any_worker_runs(pod):
    pod.launch("1 train")
    others = [pod.start("launch", "dpo.yaml"), pod.start("setup")]
    assert all("jaxrl is running" in finish(process, status=2) for process in others)
    assert pod.starts() == [1, 1]


def test_a_launch_that_gcloud_repeats_starts_one_run(pod):
    pod.write("connection-drops")
    pod.launch("train")


def test_stop_lets_the_run_save(pod):
    pod.launch("train")
    assert pod.run("stop").count("stopped with status 143") == 2
    assert pod.run("logs", "--lines", "1").count(": saved") == 2
    pod.run("launch", "dpo.yaml")


def test_stop_kills_only_when_forced(pod):
    pod.launch("hang")
    assert "still running" in pod.run("stop", "--timeout", "0", status=1)
    assert pod.run("status").count("running, and being stopped") == 2
    assert pod.run("stop", "--timeout", "0", "--force").count("stopped with status 137") == 2


@pytest.mark.parametrize(("plan", "status"), [("0", 0), ("0 1", 1)])
def test_selfcheck_passes_only_if_it_passes_on_every_worker(pod, plan, status):
    pod.write("plan", plan)
    pod.run("selfcheck", "--output-dir", "gs://bucket/self check", status=status)
    assert pod.arguments(0)[1:] == pod.arguments(1)[1:] == ["selfcheck", "--output-dir", "gs://bucket/self check"]


def test_selfcheck_can_measure_the_speed(pod):
    pod.write("plan", "0")
    pod.run("selfcheck", "--speed")
    assert pod.arguments(1)[1:] == ["selfcheck", "--speed"]


@pytest.mark.parametrize("options", [[], ["--queued"]])
def test_time_to_save_before_maintenance_is_asked_of_the_alpha_track(cloud, options):
    cloud.run("create", "v4-8", "--autocheckpoint-enabled", *options)
    (call,) = cloud.calls("alpha compute")
    assert " create " in call
    assert " --autocheckpoint-enabled " in call


def test_no_connection_waits_for_a_dead_worker_for_ever(cloud):
    output = cloud.run("watch", *OPERANDS["watch"], "--dry-run")
    for program in ("ssh", "scp"):
        commands = [line for line in output.splitlines() if f"tpu-vm {program} " in line]
        assert commands
        for option in ("ConnectTimeout", "ServerAliveInterval"):
            assert all(f"--{program}-flag=-o{option}=" in command for command in commands)


@pytest.mark.skipif(not shutil.which("ssh-agent"), reason="needs OpenSSH")
def test_an_ssh_key_that_gcloud_could_not_use_is_refused_first(cloud, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ssh")
    for tool in ("ssh-add", "ssh-keygen"):
        (folder / tool).symlink_to(shutil.which(tool))
    cloud.env |= {"PATH": f"{cloud.env['PATH']}:{folder}", "SSH_AUTH_SOCK": str(folder / "agent")}
    key = cloud.cwd / ".ssh/google_compute_engine"
    key.parent.mkdir()

    def openssh(*command):
        subprocess.run(command, env=cloud.env, check=True, capture_output=True)

    openssh("ssh-keygen", "-t", "ed25519", "-N", "a passphrase", "-f", key)
    assert "needs a passphrase" in cloud.watch(status=2)
    openssh("ssh-keygen", "-p", "-P", "a passphrase", "-N", "", "-f", key)

    with subprocess.Popen(["ssh-agent", "-D", "-a", folder / "agent"], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            openssh("ssh-keygen", "-t", "ed25519", "-N", "", "-f", folder / "other")
            openssh("ssh-add", folder / "other")
            assert f"Run: ssh-add '{key}'" in cloud.watch(status=2)
            assert cloud.calls() == []
            # gcloud does not look at the agent for one worker.
            cloud.run("create", "v5e-8", "--dry-run")
            openssh("ssh-add", key)
            cloud.run("create", "v5e-16")
        finally:
            agent.terminate()


def test_variables_and_secrets_reach_the_run_in_a_private_file(pod):
    pod.env["KEY"] = secret = 'it\'s "$(secret)"\nof two lines'
    options = ["--secret", "KEY", "--env", "root=a=b c", "--env", "EMPTY="]
    shown = pod.run("setup", *options, "--dry-run") + pod.run("setup", *options)
    pod.launch("0")
    assert pod.environment(1).items() >= {"KEY": secret, "root": "a=b c", "EMPTY": ""}.items()
    assert "two lines" not in shown + pod.run("logs") + "".join(pod.calls())
    (copy,) = [path for path in pod.home(1).rglob("*") if path.is_file() and b"two lines" in path.read_bytes()]
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("options", "key"), [([], "for-the-cloud"), (["--env", "WANDB_BASE_URL=http://own.test:8080/"], "for-our-own")]
)
def test_the_key_that_wandb_login_saved_for_the_workers_server_is_sent(pod, options, key):
    (pod.cwd / ".netrc").write_text(
        "machine other.test login user password for-another\n"
        "machine api.wandb.ai\n  login user\n  password for-the-cloud\n"
        "machine own.test:8080\n  login user\n  password for-our-own\n"
    )
    shown = pod.run("setup", "--secret", "WANDB_API_KEY", *options)
    pod.launch("0")
    assert pod.environment(1)["WANDB_API_KEY"] == key
    assert key not in shown + "".join(pod.calls())


@pytest.mark.parametrize("argument", ["sk-Typed", "KEY=sk-Typed", "TYPED123"])
def test_a_secret_that_is_typed_by_mistake_is_not_repeated(cloud, argument):
    assert "typed" not in cloud.run("setup", "--secret", argument, status=2).lower()


def test_extra_packages_are_held_to_the_pinned_stack(pod):
    assert "cannot install --pip" in pod.run("setup", "--pip", "jax==0.4.1", status=2)
    stack, extras = [call for call in (pod.home(0) / "uv-calls").read_text().splitlines() if "--constraint" in call][
        -2:
    ]
    assert "--constraint ../" + re.search(r"--constraint (\S+)", stack)[1] in extras


def test_escape_codes_are_spelt_out(pod):
    override = "name=é\x1b]0;title\x07\x9b2J\u202e"
    pod.launch("0", override)
    assert pod.arguments(0)[2:] == [override]
    assert r"name=é\x1b]0;title\x07\xc2\x9b2J\xe2\x80\xae" in pod.run("logs")
    assert "\x1b" not in pod.run("launch", "dpo.yaml", override, "--dry-run") + pod.run("launch", "\x1b[2J", status=2)


def test_the_status_is_recorded_when_a_shutdown_signals_every_process(pod):
    pod.launch("train")
    wait_until(lambda: "step 1" in (pod.home(1) / "jaxrl-tpu/run/log").read_text())
    group = os.getpgid(int((pod.home(1) / "jaxrl-tpu/run/pid").read_text()))
    os.killpg(group, signal.SIGTERM)
    os.killpg(group, signal.SIGHUP)
    wait_until(lambda: "worker 1: running" not in pod.run("status"))
    assert "worker 1: exited with status 143" in pod.run("status")


def test_a_process_that_the_run_leaves_behind_does_not_keep_it_alive(pod):
    pod.launch("leave-a-child")
    wait_until(lambda: pod.run("status").count("exited with status 0") == 2)


def test_a_machine_without_jaxrl_checks_with_uv_or_says_that_it_cannot(cloud, tmp_path):
    # A checkout with no virtual environment of its own.
    checkout = tmp_path / "checkout"
    shutil.copytree(TPU, checkout / "tpu")
    cloud.write("no-jaxrl")

    def check():
        command = [checkout / "tpu/check.sh", "dpo.yaml"]
        return subprocess.run(command, cwd=cloud.cwd, env=cloud.env, capture_output=True, text=True)

    assert "found no mistake" in check().stderr
    assert "pip install" in (cloud.cwd / "uv-calls").read_text()
    cloud.write("install-fails")
    unchecked = check()
    assert (unchecked.returncode, "nothing was checked" in unchecked.stderr) == (69, True)

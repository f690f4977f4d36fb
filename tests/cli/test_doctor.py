"""`workers doctor`: here, on a real Slurm, and over a real sshd."""

import re
import signal
import subprocess
import venv
from pathlib import Path

import pytest

from tests.cli.support import COMMAND, workers
from tests.managers.queues.support import slurm_file, templated
from tests.support import wait_until

EXAMINATION = ["start", "network", "node", "python", "packages", "folder", "round trip", "clean-up"]


def doctor(*words, **options):
    """Each step's verdict and text, in order, and under "fix" the fix."""
    printed = workers("doctor", *words, **options).stdout
    found = re.findall(r"^(ok|note|FAIL) +(\S+(?: \S+)?) +\d+\.\d\d s  (.*(?:\n .*)*)", printed, re.MULTILINE)
    steps = {step: f"{verdict} {text}" for verdict, step, text in found}
    fix = re.search(r"^Fix: (.+)", printed, re.MULTILINE)
    return steps | ({"fix": fix[1]} if fix else {})


def test_local_workers(queue_file):
    steps = doctor("local")
    assert list(steps) == ["settings", *EXAMINATION]
    assert all(text.startswith("ok") for text in steps.values())
    assert "loopback" in steps["network"] and "is shared" in steps["folder"]
    assert not list(Path.cwd().iterdir())


def test_a_failure_shows_no_secret(queue_file, monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "from-the-shell")
    line = "export MY_PASSWORD='in the line'; echo $SITE_TOKEN $API_KEY https://me:in-a-url@host; false"
    steps = doctor("local", "-o", "env=API_KEY=from-the-option", "-o", f"setup={line}", status=1)
    assert "FAIL" in steps["start"] and "*** *** https://***@host" in steps["start"]
    assert not re.search("from-the|in the line|in-a-url", str(steps))
    assert "Correct that line" in steps["fix"]


def test_no_value_of_env_and_no_token_in_a_url_is_shown(queue_file):
    values = {"DB": "it's-5ecret", "PEM": "first-5ecret\nsecond-5ecret", "PIN": "42", "STEP": "start"}
    urls = "https://5ecret@host/a.git https://5ecret:x-oauth-basic@host 'https://host/b?sig=5ecret&x=5ecret'"
    line = f'echo "$DB" "$PEM" PIN=$PIN {urls}; false'
    words = [word for name, value in values.items() for word in ("-o", f"env={name}={value}")]
    done = workers("doctor", "local", *words, "-o", f"setup={line}", status=1)
    assert "5ecret" not in done.stdout + done.stderr
    assert re.search(r"FAIL start .*PIN=\*\*\* https://\*\*\*@host/a.git", done.stdout, re.DOTALL)


def test_a_misspelt_queue_is_not_taken_for_a_host(queue_file):
    queue_file("queue_type: LOCAL\nqueues: {laptop: }")
    steps = doctor("lpatop", "-o", "ssh_command=false", status=1)
    assert "Did you mean 'laptop'" in steps["settings"]


@pytest.mark.slow
def test_a_manager_is_not_taken_for_a_host(queue_file):
    def settings(*words):
        return doctor(*words, "-o", "ssh_command=false", status=1)["settings"]

    assert "Did you mean the manager 'slurm'? For an SSH host, add --host" in settings("slrum")
    assert settings("ssh") == "FAIL SSHManager needs -o hosts=HOST."
    assert settings("slurm1") == settings("ssh", "-o", "hosts=slurm1") == "ok SSHManager(['slurm1'])"


def test_a_slurm_queue_is_asked_for_as_little_as_it_allows(queue_file, slurm):
    templated(queue_file, keys="cores_min: 2\nn: 16\nrun_time_max: 259200")
    steps = doctor()
    assert list(steps) == ["settings", "commands", "submission", "queue wait", *EXAMINATION]
    assert "--ntasks=2 --time=10" in steps["submission"]
    assert steps["network"].startswith("ok forward")
    slurm.wait_until_empty()


@pytest.mark.parametrize(
    ("keys", "words", "step", "fix"),
    [
        ("bin_dir: /nowhere", [], "commands", "login node"),
        ("partition: nowhere", [], "submission", "refused"),
        ("{mode: sbatch, options: --hold}", ["--timeout", 1], "queue wait", "--timeout"),
        ("python: /nowhere", [], "start", "python="),
    ],
)
def test_a_failure_is_put_down_to_its_step(queue_file, slurm, keys, words, step, fix):
    queue_file(slurm_file(keys))
    steps = doctor("q", *words, status=1)
    assert list(steps)[-2:] == [step, "fix"]
    assert steps[step].startswith("FAIL") and fix in steps["fix"]
    slurm.wait_until_empty()


def test_ctrl_c_leaves_no_job(queue_file, slurm):
    argv = [*COMMAND, "doctor", "slurm", "-o", "options=--hold"]
    with subprocess.Popen(argv, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(slurm.queue)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    slurm.wait_until_empty()


def test_behind_a_firewall_with_no_shared_folder(queue_file, slurm_firewall):
    steps = doctor("slurm", prefix=[*slurm_firewall.prefix, "env", f"--chdir={slurm_firewall.scratch}"])
    assert steps["network"].startswith("ok reverse")
    assert steps["folder"].startswith("note") and "is not shared" in steps["folder"]


def test_an_ssh_host_with_a_bare_python(queue_file, sshd, tmp_path):
    venv.create(tmp_path / "bare")
    steps = doctor(f"4*{sshd.host}", "-o", f"ssh_config={sshd.config}", "-o", f"python={tmp_path}/bare/bin/python")
    assert list(steps) == ["settings", "login", *EXAMINATION]
    assert steps["settings"] == f"ok SSHManager(['{sshd.host}'])"
    assert steps["network"].startswith("ok relay")
    assert steps["packages"].startswith("note missing: ")


def test_an_ssh_queue_is_asked_for_as_little_as_it_allows(queue_file, sshd):
    keys = f"hosts: 8*{sshd.host}, ssh_config: {sshd.config}, cores_min: 2, cores_max: 4"
    queue_file(f"queue_type: SSH\nqueues: {{q: {{{keys}}}}}")
    assert doctor("q")["settings"].startswith(f"ok SSHManager(['2*{sshd.host}'])")


def test_a_login_that_fails(queue_file, sshd):
    config = sshd.write_config("UserKnownHostsFile /dev/null", name="doctor_config")
    steps = doctor("--host", sshd.host, "-o", f"ssh_config={config}", status=1)
    assert steps["login"].startswith("FAIL") and "host key" in steps["login"] and steps["fix"]

"""From a laptop through real sshd to real Slurm, where each host has a network of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures.far import make_venv
from tests.support import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "overnight.py"


@pytest.fixture
def login(desk, start_sshd, monkeypatch):
    """Starts sshd on a host of a lab. Returns the options with which `attach` reaches it."""

    def reach(lab, host="login"):
        sshd = start_sshd(env=lab.env | {"XDG_STATE_HOME": desk.state}, prefix=lab.on(host))
        monkeypatch.setenv("SLURM_CONF", "/dev/null")  # any of Slurm's commands that ran here would fail at once
        return {"via": sshd.host, "ssh_config": str(sshd.config), "ssh_command": " ".join([*lab.on(host), "ssh"])}

    return reach


def flags_of(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


@pytest.mark.parametrize("network", ["--netns", pytest.param("--firewall", marks=pytest.mark.long)])
def test_a_map_outlives_its_script_and_then_its_login_node(use_slurm, desk, login, network):
    lab = use_slurm(network)
    first, second = login(lab), login(lab, "n3")
    bare_python, _ = make_venv(desk.folder / "bare")
    source = """
        attach("scan", python={python!r}, **{options!r})
        group = add_workers(SlurmManager(2, time="20m", replace=True, options=["--exclude=n3"]), name="cpu")
        add_workers(SlurmManager(1, options=["--begin=now+3600"]), name="later", min_workers=0)
        print([worker_info(worker)[:4] for worker in group])
        assert pmap(gated, range(9), name="map", batch_size=1) == [x * x for x in range(9)]
    """
    client = desk.start(source.format(python=str(bare_python), options=first))
    workers = client.stdout.readline()
    assert workers, client.stderr.read()
    desk.wait_for(maps=[["map", 4, 9]], host="login")
    client.kill()
    jobs = lab.queue()
    if network == "--netns":  # the other login node reaches the first one's coordinator
        assert "4/9" in desk.command("top", "scan", "--once", *flags_of(second))
    desk.kill_coordinator()
    client = desk.start(source.format(python=str(bare_python), options=second))
    assert client.stdout.readline() == workers
    desk.open()
    desk.finish(client)
    assert [desk.runs(x) for x in range(9)] == [1] * 9
    assert desk.claim["host"] == "n3" and lab.queue() == jobs and len(jobs) == 2
    assert " serving " in desk.command("clusters", *flags_of(first))
    desk.command("stop", "scan", *flags_of(first))
    lab.wait_until_empty()


@pytest.mark.parametrize("how", ["lease", "lease after a death", "stop after a death"])
def test_no_job_is_left(slurm, desk, how):
    other = slurm.submit("--hold")
    source = f"""
        attach("scan", lease={"'1h'" if "stop" in how else 2})
        add_workers(SlurmManager(1))
        add_workers(SlurmManager(2, mode="array", options=["--begin=now+3600"]), min_workers=0)
        print(flush=True), input()
    """
    client = desk.start(source)
    client.stdout.readline()
    assert len(slurm.queue()) == 4
    if "death" in how:
        desk.kill_coordinator()
    client.kill()
    if how == "lease after a death":
        wait_until(lambda: not slurm.queue("%i", "--states=running,completing"), 30)
        desk.run("attach('scan')")  # only now can anyone cancel those that wait
    elif how == "stop after a death":
        desk.command("stop", "scan")
    wait_until(lambda: slurm.queue() == [other], 30)


def test_a_queue_that_names_the_same_login_works_in_a_cluster_there(slurm, desk, login):
    options = login(slurm)
    (desk.folder / "queue.yaml").write_text(json.dumps({"queue_type": "SLURM", "queues": {"cpu": options}}))
    source = f"""
        from managers import from_queue
        attach("scan", **{options!r})
        add_workers(from_queue("cpu", 1, config="queue.yaml"))
        print(pmap(abs, [-1]))
    """
    assert desk.run(source).stdout == "[1]\n"
    desk.command("stop", "scan", *flags_of(options))
    slurm.wait_until_empty()


def test_a_job_that_starts_after_a_take_over_joins_the_heir(slurm, desk):
    source = """
        attach("scan")
        add_workers(SlurmManager(1, options=["--begin=now+3600"]), name="cpu")
        print(pmap(gated, range(3), name="map"))
    """
    client = desk.start(source)
    assert "waiting for 1 worker" in client.stderr.readline()
    desk.kill_client(client)
    desk.kill_coordinator()
    client = desk.start(source)
    desk.wait_for(clients=1, coming=1, state="serving")
    (job,) = slurm.queue()
    slurm.run("scontrol", "update", f"jobid={job}", "starttime=now")
    assert desk.finish(client).stdout == "[0, 1, 4]\n" and slurm.queue() == [job]


def test_a_script_rides_out_a_broken_login(slurm, desk, start_sshd):
    sshd = start_sshd(env=slurm.env | {"XDG_STATE_HOME": desk.state})
    source = f"""
        attach("scan", via={sshd.host!r}, ssh_config={str(sshd.config)!r})
        print(remote_call_fetch(gated, add_workers(SlurmManager(1)), 7))
    """
    client = desk.start(source)
    desk.await_runs(7)
    sshd.drop_logins()
    desk.open()
    assert desk.finish(client).stdout == "49\n" and sshd.logins() == 2 and desk.runs(7) == 1


def test_the_example_finds_the_onset_of_chaos(slurm, desk, start_sshd):
    sshd = start_sshd(env=slurm.env | {"XDG_STATE_HOME": desk.state})
    argv = [sys.executable, EXAMPLE, "--steps=20000", "--workers=2", "--slurm", "--via", sshd.host]
    for _ in range(2):
        done = subprocess.run([*argv, "--ssh-config", sshd.config], cwd=desk.folder, capture_output=True, text=True)
        assert done.stdout == "chaos begins at 3.570\n", done.stderr
        assert len(slurm.queue()) == 1

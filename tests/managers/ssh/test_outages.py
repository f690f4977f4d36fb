"""Whole clusters behind a login that breaks."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from managers import SlurmManager, SSHManager
from tests.support import alive, wait_until, write_script
from workers import Cluster, WorkerLost, remote_call, remote_call_fetch

LIVENESS = 3


@pytest.fixture(params=["asyncssh", "openssh", "srun", "sbatch"])
def far(request, campus):
    """The way to a login node, its sshd, and the class and arguments of a manager of two workers there."""
    if request.param in ("asyncssh", "openssh"):
        way, sshd = campus.login_node()
        options = {"ssh_config": str(sshd.config), "ssh_command": "ssh" if request.param == "openssh" else None}
        yield way, sshd, SSHManager(f"2*{sshd.host}", **options)
        return
    slurm = request.getfixturevalue("slurm")
    way, sshd = campus.login_node(laptop_is_there=True, env=slurm.env)
    options = {"ssh_config": str(sshd.config), "ssh_command": [*way.laptop.prefix, "ssh"]}
    yield way, sshd, SlurmManager(2, mode=request.param, via=sshd.host, **options)
    slurm.wait_until_empty(30)


def test_a_map_survives_a_reset_a_long_silence_and_a_new_address(far, tmp_path, capfd):
    way, sshd, manager = far
    runs, allowed, count = tmp_path / "runs", tmp_path / "allowed", 40

    def item(number):
        with runs.open("a") as file:
            file.write(f"{number}\n")
        while allowed.stat().st_size <= number:
            time.sleep(0.02)
        print(f"item {number}.")
        return number, bytes(300_000)

    def allow(items):
        os.truncate(allowed, items)

    def reach(items):
        allow(items)
        wait_until(lambda: str(items) in runs.read_text().split() or results.done(), 40)

    runs.touch()
    allowed.touch()
    with ThreadPoolExecutor(1) as thread, Cluster(liveness=LIVENESS) as cluster:
        ids = list(cluster.add_workers(manager))
        results = thread.submit(cluster.pmap, item, range(count), batch_size=1)
        reach(5)
        allow(10)
        sshd.drop_logins()
        reach(15)
        way.cut()
        allow(20)
        time.sleep(2.5 * LIVENESS)
        way.mend()
        reach(25)
        way.change_address()
        allow(count)
        assert results.result(40) == [(number, bytes(300_000)) for number in range(count)]
        assert list(cluster.worker_ids()) == ids
    assert sorted(map(int, runs.read_text().split())) == list(range(count))
    out, err = capfd.readouterr()
    assert [out.count(f"item {number}.") for number in range(count)] == [1] * count
    assert (err.count("is down"), err.count("is back"), len(err.splitlines())) == (3, 3, 6), err


def test_when_the_lease_ends_calls_fail_and_nothing_is_left(far):
    way, _, manager = far
    with Cluster(lease=4) as cluster:
        worker, _ = cluster.add_workers(manager)
        pid = remote_call_fetch(os.getpid, worker)
        call = remote_call(signal.pause, worker)
        way.cut()
        with pytest.raises(WorkerLost, match="lease"):
            call.result(30)
        wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("waiting_in", ["remote_call_fetch(time.sleep, group, 600)", "add_workers(manager)"])
def test_ctrl_c_during_an_outage_ends_the_script_and_later_its_workers(far, tmp_path, waiting_in):
    way, _, manager = far
    arguments, options = manager.made_with
    source = f"""
        import os, signal, sys, time
        from managers import *
        from workers import add_workers, remote_call_fetch

        signal.signal(signal.SIGINT, signal.default_int_handler)
        manager = {type(manager).__name__}(*{arguments!r}, **{options!r})
        group = add_workers(manager)
        print(remote_call_fetch(os.getpid, group), flush=True)
        sys.stdin.readline()
        {waiting_in}
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, write_script(tmp_path, source)], **pipes) as driver:
        try:
            pid = int(driver.stdout.readline())
            way.cut()
            driver.stdin.close()
            assert b"is down" in driver.stderr.readline()
            driver.send_signal(signal.SIGINT)
            driver.wait(30)
        finally:
            driver.kill()
    assert alive(pid)
    way.mend()
    wait_until(lambda: not alive(pid), 30)

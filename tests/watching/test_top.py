"""`workers top`, from another process."""

import contextlib
import io
import os
import subprocess
import sys
import threading

import pexpect
import pytest
from rich.console import Console

from managers import SlurmManager
from tests.cli.support import COMMAND, workers
from tests.support import require, wait_until, write_script
from tests.watching.support import spin, stacks_with, top, until_exists
from workers import WorkersError, add_workers, pmap, remote_call
from workers.cli.reaching import MonitorClient
from workers.cli.top import screen
from workers.net import unix
from workers.protocol import requests
from workers.protocol.views import ErrorView, JobView, MapView, Overview, WorkerView


@contextlib.contextmanager
def script_with_a_worker(folder, name):
    source = "from workers import *; add_workers(1); print(flush=True); input()"
    argv = [sys.executable, write_script(folder, source, name)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        try:
            script.stdout.readline()
            yield script
        finally:
            script.kill()


@pytest.mark.slow
def test_it_shows_workers_maps_and_errors(pair, tmp_path):
    def solve(index):
        if index == 3:
            raise ValueError("[red]no[/red] \x1b[2J")
        if index == 9:
            until_exists(tmp_path / "go")

    remote_call(spin, 2, 600)
    mapping = threading.Thread(target=pmap, args=(solve, range(10)), kwargs={"on_error": repr, "batch_size": 1})
    mapping.start()
    try:
        view = wait_until(lambda: (view := top())["maps"] and view["maps"][0]["done"] == 8 and view)
        text = workers("top", os.getpid(), "--once", env=os.environ | {"COLUMNS": "80"}).stdout
    finally:
        (tmp_path / "go").touch()
        mapping.join()
    busy, stuck = view["workers"]
    assert view["version"] == 1 and view["jobs"][0]["state"] == "running"
    assert (busy["function"], stuck["item"], stuck["state"]) == ("spin", 9, "busy")
    assert busy["cpu"] > 0 and busy["memory"] > 10 << 20
    assert view["maps"][0]["failed"] == 1 and view["maps"][0]["time_to_go"] > 0
    assert "item 9" in text and "8/10" in text and "\x1b" not in text
    assert view["errors"][0]["item"] == 3 and view["errors"][0]["text"].startswith("ValueError: [red]no")
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.slow
def test_it_follows_a_cluster_until_that_ends(tmp_path):
    with script_with_a_worker(tmp_path, "sweep.py") as script:
        argv, env = [*COMMAND[1:], "top", str(script.pid)], os.environ | {"TERM": "xterm"}
        with pexpect.spawn(COMMAND[0], argv, encoding="utf-8", timeout=40, env=env) as terminal:
            terminal.expect("1 idle")
            terminal.expect("1 idle")
            script.kill()
            terminal.expect_exact("(ended)")
            terminal.expect(pexpect.EOF)
        assert terminal.exitstatus == 0
    assert script.pid not in [address.pid for address in unix.listed_clusters()]


@pytest.mark.slow
def test_one_of_several_clusters_must_be_named(tmp_path):
    with script_with_a_worker(tmp_path, "first.py") as first, script_with_a_worker(tmp_path, "second.py"):
        assert f"first.py:{first.pid}" in workers("top", status=1).stderr
        assert "no cluster 'third.py'" in workers("stacks", "third.py", status=1).stderr
        assert top("first.py")["cluster"] == f"first.py:{first.pid}"


def own_address():
    return next(address for address in unix.listed_clusters() if address.pid == os.getpid())


@pytest.mark.linux
def test_an_onlooker_can_only_look(pair):
    with (
        contextlib.closing(MonitorClient("", unix.dial_cluster(own_address()))) as onlooker,
        pytest.raises(WorkersError),
    ):
        onlooker.ask(requests.RemoveWorkers([2]))
    assert list(pair) == [2, 3]


@pytest.mark.linux
def test_another_user_is_turned_away(pair):
    require(os.geteuid() == 0, "becoming another user needs root")
    program = (
        "import os, socket; os.setuid(65534); sock = socket.socket(socket.AF_UNIX); sock.settimeout(30);"
        f" sock.connect({own_address().path!r}); print(sock.recv(1))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "b''\n"


def test_jobs_show_why_they_wait_and_how_long_they_have(slurm, cluster):
    add_workers(SlurmManager(1, time="10m"))
    add_workers(SlurmManager(1, options="--begin=now+1hour"), min_workers=0)
    remote_call(spin, 2, 600)
    stacks_with("in spin")
    running, queued = wait_until(lambda: (jobs := top()["jobs"])[1]["reason"] and jobs)
    assert running["state"] == "running" and 400 < running["time_left"] <= 600
    assert queued["state"] == "queued" and "BeginTime" in queued["reason"]


def test_two_thousand_workers_fit_a_small_terminal():
    name = "a_module.AClass.with_a_method_that_has_a_long_name"
    many = [
        WorkerView(id, f"node{id:04}.cluster.example", str(id), "busy", name, 100_000 + id, id % 1500, 7.9, 8, 30 << 30)
        for id in range(2, 2002)
    ]
    jobs = [JobView(f"123456_{n}", "SlurmManager(2000)", "queued", f"reason {n % 9}", 0, 1, None) for n in range(500)]
    maps = [MapView(name, 100_000, 12, 5_000_000, 1234.5, 4000, False)] * 9
    errors = [ErrorView(1, 2, name, 5, "ValueError: " + "x" * 300)] * 20
    console = Console(file=(output := io.StringIO()), width=80)
    console.print(screen("sweep.py:1", Overview(5000, 6000, jobs, many, maps, errors), 80, 24))
    lines = output.getvalue().splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert "2,000 busy" in lines[0]
    assert all(
        part in next(line for line in lines if "node1499" in line) for part in ("item 101499", "25 min", "30.0G")
    )

"""`workers start` and ExternalManager."""

import os
import pty
import select
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from managers import ExternalManager, ManagerError
from tests.cli.support import COMMAND, workers
from tests.support import wait_until
from workers import Cluster, __version__, add_workers, my_id, pmap, remote_call_fetch


@pytest.fixture
def door():
    """An ExternalManager that has been added, and its group."""
    with Cluster(listen="127.0.0.1"):
        manager = ExternalManager()
        yield manager, add_workers(manager)


@pytest.fixture
def start(door):
    """Runs the manager's own command, as installed."""
    manager, _ = door
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    started = []

    def run(cookie=f"{manager.cookie}\n"):
        process = subprocess.Popen(shlex.split(manager.command), stdin=subprocess.PIPE, env=os.environ | {"PATH": path})
        started.append(process)
        with process.stdin:
            process.stdin.write(cookie.encode())
        return process

    yield run
    for process in started:
        process.kill()
        process.wait()


def test_version_and_usage():
    assert workers("--version").stdout == f"hpc-workers {__version__}\n"
    assert "COMMAND" in workers(status=2).stderr
    # Some versions of argparse quote the choices, and some do not.
    assert "start, map, queues" in workers("strat", status=2).stderr.replace("'", "")


@pytest.mark.slow
def test_workers_come_and_go_during_a_map(door, start, tmp_path):
    _, group = door

    def item(number):
        import time

        (tmp_path / f"busy-{my_id()}").touch()
        while my_id() == 2:
            time.sleep(0.05)
        return number, my_id()

    with ThreadPoolExecutor(1) as thread:
        mapping = thread.submit(pmap, item, range(6))
        first = start()
        wait_until((tmp_path / "busy-2").exists)
        first.kill()
        wait_until(lambda: not group)
        second = start()
        assert mapping.result(60) == [(number, 3) for number in range(6)]
    group.close()
    assert second.wait(20) == 0


@pytest.mark.slow
def test_a_worker_loads_no_driver_and_no_other_dependency(door, start, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # so that its runner is forked, and has all that the command loaded
    manager, group = door
    start(f"\ufeff {manager.cookie}\r\n")
    wait_until(lambda: group)
    loaded = remote_call_fetch(lambda: set(sys.modules), group[0])
    unwanted = {"workers.coordinator", "managers", "yaml", "jinja2", "asyncssh", "cryptography", "ifaddr", "tqdm"}
    assert "workers.cli.start" in loaded
    assert not loaded & unwanted


def test_a_wrong_cookie_is_explained_on_both_sides(door, capsys):
    manager, group = door
    said = workers("start", manager.address, input="not-the-right-one\n", status=1).stderr
    assert "cookie" in said and said.count("\n") == 1
    noticed = wait_until(lambda: capsys.readouterr().err)
    assert "refused a worker from 127.0.0.1" in noticed and "cookie" in noticed
    assert manager.cookie not in said + noticed and not group


def test_the_cookie_dies_with_the_group(door):
    manager, group = door
    group.close()
    assert "cookie" in workers("start", manager.address, input=manager.cookie, status=1).stderr


def test_mistakes_take_one_line(door):
    manager, _ = door
    assert "No cookie came on standard input" in workers("start", manager.address, status=1).stderr


@pytest.mark.slow
def test_a_terminal_is_asked_for_the_cookie_and_does_not_show_it(door):
    manager, group = door
    ours, theirs = pty.openpty()
    argv = [*COMMAND, "start", manager.address]
    process = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    try:
        assert os.read(ours, 1000) == b"Cookie: "
        os.write(ours, f"{manager.cookie}\n".encode())
        wait_until(lambda: group)
        assert not select.select([ours], [], [], 0)[0] or not os.read(ours, 1000).strip()
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_the_manager_refuses_what_it_cannot_do():
    with pytest.raises(ManagerError, match="until it is given to add_workers"):
        _ = ExternalManager().cookie
    with pytest.raises(TypeError, match="cannot apply cwd"):
        ExternalManager(cwd="/tmp")

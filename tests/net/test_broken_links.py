"""A worker behind a tunnel on loopback, which breaks its links. test_resuming.py drops packets as well."""

import contextlib
import itertools
import os
import select
import socket
import struct
import subprocess
import sys
import threading

import pytest

from managers import ExternalManager
from tests.api.support import count_run, occupy, runs, supervisor_of
from tests.support import wait_until
from tests.worker.test_joining import run_worker
from workers import ANY, Cluster, WorkerLost, add_workers, remote_call, remote_call_fetch, worker_info, worker_logs
from workers.protocol.handshake import cookie_name


class Tunnel(threading.Thread):
    """Breaks each link after `budget` bytes, by turns with a reset and a close. It loses what it has just read."""

    def __init__(self, address):
        super().__init__()
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.budget, self.links, self.is_wanted = float("inf"), 0, True

    def run(self):
        with self.listener:
            while self.is_wanted:
                if select.select([self.listener], [], [], 0.05)[0]:
                    with contextlib.suppress(OSError), self.listener.accept()[0] as near:
                        self.links += 1
                        with socket.create_connection(self._target) as far:
                            self._carry(near, far)

    def _carry(self, near, far):
        carried, waiting = 0, {near: b"", far: b""}
        other = {near: far, far: near}
        while self.is_wanted and carried < self.budget:
            sources, sinks = [end for end in other if not waiting[other[end]]], [end for end in other if waiting[end]]
            readable, writable, _ = select.select(sources, sinks, [], 0.05)
            for end in writable:
                waiting[end] = waiting[end][end.send(waiting[end], socket.MSG_DONTWAIT) :]
            for end in readable:
                if not (data := end.recv(1 << 16 if self.budget > 1 << 20 else 1000)):
                    return
                waiting[other[end]] = data
                carried += len(data)
        for end in other:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", self.links % 2, 0))


@contextlib.contextmanager
def behind_a_tunnel(**options):
    with Cluster(listen="127.0.0.1", echo=False, **options) as cluster:
        group = add_workers(manager := ExternalManager())
        (tunnel := Tunnel(manager.address)).start()
        argv = [sys.executable, "-m", "workers", "start", tunnel.address]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as worker:
            try:
                print(manager.cookie, file=worker.stdin, flush=True)
                group.wait(1, timeout=60)
                yield cluster, manager, tunnel, worker
            finally:
                tunnel.is_wanted = False
                tunnel.join()
                worker.kill()


@pytest.mark.slow
def test_calls_run_once_and_print_everything_though_links_keep_breaking(tmp_path):
    def work(number):
        print(number)
        return count_run(tmp_path, number)

    with behind_a_tunnel() as (_, _, tunnel, _):
        remote_call_fetch(count_run, 2, tmp_path, "first")
        tunnel.budget = 25_000  # the handshake, and more than one TLS record
        for count in itertools.count(20, 20):
            assert [future.result() for future in [remote_call(work, 2, count - n) for n in range(20)]] == [1] * 20
            if tunnel.links > 5:
                break
        assert sorted(map(int, worker_logs(2).split())) == list(range(1, count + 1))
        assert {runs(tmp_path, number + 1) for number in range(count)} == {1}


@pytest.mark.slow
def test_large_values_cross_both_ways_at_once_over_many_links():
    with behind_a_tunnel() as (_, _, tunnel, _):
        tunnel.budget = 11_000_000
        values = [os.urandom(30 << 20), os.urandom(20 << 20)]
        futures = [remote_call(bytes, 2, value) for value in values]
        assert [future.result() == value for future, value in zip(futures, values, strict=True)] == [True, True]
        assert tunnel.links > 5


@pytest.mark.slow
def test_only_the_sessions_own_secret_takes_it_over(tmp_path):
    with behind_a_tunnel() as (cluster, manager, tunnel, _):
        future, release = occupy(2, tmp_path)
        link = cluster._driver.coordinator.links[2]
        assert link.session_secret != manager.cookie
        for guess in manager.cookie, "0" * 64:
            claim = f"h.cookie_name = lambda _: {cookie_name(link.session_secret)!r}"
            assert "wrong cookie" in run_worker(manager.address, guess, claim).stderr
        release.touch()
        assert future.result() == "released" and tunnel.links == 1


@pytest.mark.slow
def test_a_worker_that_was_given_up_is_turned_away_and_leaves(tmp_path, capsys):
    with behind_a_tunnel() as (_, _, tunnel, worker):
        future, _ = occupy(2, tmp_path)
        (supervisor := supervisor_of(2)).suspend()
        tunnel.budget = 0
        assert isinstance(future.exception(), WorkerLost)
        tunnel.budget = float("inf")
        supervisor.resume()
        worker.wait(30)
        assert "has given this worker up" in worker.stderr.read()
    assert "refused a worker" not in capsys.readouterr().err


def test_a_call_is_not_given_to_a_worker_that_may_be_dead():
    with behind_a_tunnel() as (cluster, _, _, worker):
        link = cluster._driver.coordinator.links[2]
        worker.kill()
        wait_until(lambda: link.worker.queue.is_away)
        future = remote_call(abs, ANY, -1)
        wait_until(lambda: worker_info(2).state == "lost")
        add_workers(1)
        assert future.result() == 1


@pytest.mark.slow
@pytest.mark.parametrize("lease", [3, 600])
def test_time_without_a_login_counts_against_the_lease_and_not_the_worker(tmp_path, monkeypatch, lease):
    with Cluster(liveness=1, lease=lease) as cluster:
        add_workers(1)
        future, release = occupy(2, tmp_path)
        asked = []
        launch = cluster._driver.coordinator.links[2].worker.allocation.launch
        monkeypatch.setattr(launch, "is_cut_off", lambda: asked.append(1) or True)
        (supervisor := supervisor_of(2)).suspend()
        if lease == 3:
            assert "3 s, which is the cluster's lease" in str(future.exception())
        else:
            wait_until(lambda: len(asked) > 12, what="three times the liveness")
            supervisor.resume()
            release.touch()
            assert future.result() == "released"

"""Links that are reset or go silent come back, on every route. Those that cannot are given up in time."""

import contextlib
import sys
import time

import psutil
import pytest

from tests.support import alive, wait_until

DRIVER = """
    import os, sys, time
    from managers import SSHManager
    from workers import remote_call, worker_ids, worker_info, worker_logs

    os.dup2(os.open("notices", os.O_WRONLY | os.O_CREAT), 2)

    def count():
        with open(f"runs-{{os.getpid()}}", "a") as runs:
            runs.write(".")
        lines = 0
        while not os.path.exists("stop"):
            print(lines := lines + 1)
            time.sleep(0.05)
        return lines, bytes(12 << 20)

    with Cluster(echo=False, listen=9000, {options}):
        for manager in [{managers}]:
            add_workers(manager, connect_timeout=60)
        calls = {{id: remote_call(count, id) for id in worker_ids()}}
        print(*(worker_info(id).pid for id in calls), flush=True)
        sys.stdin.readline()
        for id, call in calls.items():
            if call.exception():
                print(str(call.exception()).splitlines()[0])
                continue
            assert worker_logs(id).split() == [str(line + 1) for line in range(call.result()[0])]
            assert remote_call_fetch(lambda: open(f"runs-{{os.getpid()}}").read(), id) == "."
            print("fine")
"""


class Run:
    """A driver on the desk, each of whose workers prints until the end."""

    def __init__(self, network, driver):
        self._folder, self.driver = network.folder, driver
        self.runners = [int(pid) for pid in driver.stdout.readline().split()]
        assert self.runners, self.notices()
        self.supervisors = [psutil.Process(pid).parent() for pid in self.runners]
        wait_until(lambda: len(list(self._folder.glob("runs-*"))) == len(self.runners), 60)

    def notices(self):
        lines = (self._folder / "notices").read_text().splitlines()
        return [line for line in lines if "waiting for" not in line]  # as on a slow machine

    def await_notice(self, words):
        wait_until(lambda: any(words in line for line in self.notices()), 60, words)

    def has_no_workers(self):
        return not any(alive(one.pid) for one in self.supervisors) and not any(map(alive, self.runners))

    def finish(self):
        (self._folder / "stop").touch()
        outcomes = self.driver.communicate(b"\n", timeout=60)[0].decode().splitlines()
        assert self.driver.returncode == 0, self.notices()
        return outcomes


@pytest.fixture
def start(network, start_sshd):
    def start(route="forward", options="liveness=20", managers="OnNode(2)"):
        network.cable("eth0", "10.1.0.1/24", "10.1.0.2/24")
        if route == "reverse":
            network.desk.drop_new_connections()
        elif route == "relay":
            sshd = start_sshd(prefix=network.node.prefix, address="10.1.0.2")
            where = f"cwd={str(network.folder)!r}, python={sys.executable!r}"
            managers = f"SSHManager('2*testhost', ssh_config={str(sshd.config)!r}, {where})"
        run = Run(network, stack.enter_context(network.start(DRIVER.format(options=options, managers=managers))))
        stack.callback(lambda: run.driver.kill() or wait_until(run.has_no_workers, 30))
        return run

    with contextlib.ExitStack() as stack:
        yield start


def outlast(seconds, run):
    """That nothing happens can only be shown by waiting."""
    time.sleep(seconds)
    assert not any("lost" in line for line in run.notices())


@pytest.mark.parametrize("how", ["reset", "drop"])
@pytest.mark.parametrize("route", ["forward", "reverse", "relay"])
def test_a_broken_link_is_replaced_and_only_the_user_hears_of_it(network, start, route, how):
    run = start(route)
    network.node.block_links([one.pid for one in run.supervisors], how)
    run.await_notice("back")
    assert run.finish() == ["fine", "fine"]
    assert run.notices() == [
        "hpc-workers: the links to 2 workers on node are down. Running calls go on meanwhile.",
        "hpc-workers: the links to 2 workers on node are back.",
    ]


@pytest.mark.parametrize(
    ("route", "away", "back"),
    [
        ("forward", "ip address flush dev eth0", "ip address add 10.1.0.1/24 dev eth0"),
        ("reverse", "ip link set eth0 down", "ip link set eth0 up"),
    ],
)
def test_time_in_which_the_drivers_network_is_down_does_not_count_against_workers(network, start, route, away, back):
    run = start(route, "liveness=4")
    network.desk.run(away)
    run.await_notice("down")
    outlast(6, run)
    network.desk.run(back)
    assert run.finish() == ["fine", "fine"]


def test_when_all_hosts_go_silent_together_none_is_blamed(network, start):
    (other := network.folder / "python-on-other").write_text(
        f"#!/bin/sh\nexec {' '.join(network.node.prefix)} unshare --uts"
        f' sh -c \'hostname other && exec "$@"\' sh {sys.executable} "$@"\n'
    )
    other.chmod(0o755)
    run = start(options="liveness=4", managers=f"OnNode(), OnNode(python={str(other)!r})")
    network.desk.drop_all_packets([9000])
    run.await_notice("2 workers on 2 hosts are down")
    outlast(6, run)
    network.desk.let_all_packets_pass()
    assert run.finish() == ["fine", "fine"]


def test_a_silent_worker_is_given_up_after_liveness_and_leaves_when_it_is_back(network, start):
    run = start(options="liveness=4", managers="OnNode(2), LocalManager(1)")
    network.desk.drop_all_packets([9000])
    run.await_notice("did not answer for 4 s")
    network.desk.let_all_packets_pass()
    wait_until(lambda: not any(map(alive, run.runners[:2])))
    assert ["lost" in outcome for outcome in run.finish()] == [True, True, False]


@pytest.mark.parametrize("route", ["forward", "reverse"])
def test_workers_leave_by_themselves_when_the_lease_is_over(network, start, route):
    run = start(route, "lease=6")
    network.desk.run("ip link set eth0 down")
    run.driver.kill()
    cut_at = time.monotonic()
    wait_until(run.has_no_workers, 30)
    assert time.monotonic() - cut_at > 4


def test_the_driver_gives_workers_up_when_the_lease_is_over(network, start):
    run = start(options="lease=3")
    network.desk.run("ip link set eth0 down")
    run.await_notice("lease")
    assert all("could not be reached for 3 s" in outcome for outcome in run.finish())


@pytest.mark.parametrize("route", ["forward", "reverse", "relay"])
def test_the_dead_get_no_lease(start, route):
    run = start(route, "liveness='1h', lease='1h'")
    run.supervisors[0].kill()
    run.await_notice("supervisor was killed")
    assert len(run.notices()) == 1
    run.driver.kill()
    wait_until(run.has_no_workers, 30)

"""When no packet gets through, a worker leaves. When its driver is merely stalled, it stays."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from tests.support import alive, wait_until

LEASE = 8
BOUND = 150
"""Seconds. The probes of a full buffer are up to two minutes apart."""

DRIVER = """
    import ctypes, os, sys, time
    from workers import remote_call, worker_info

    port, traffic, stall = int(sys.argv[1]), sys.argv[2], sys.argv[3]

    def work():
        open(f"began-{port}", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.05)
        return bytes(64 << 20 if traffic == "flood" else 1)

    liveness = 3600 if traffic == "none" else 60  # which sets how often heartbeats go
    with Cluster(listen=port, lease=int(sys.argv[4]), liveness=liveness):
        group = add_workers(OnNode())
        call = remote_call(int if traffic == "none" else work, group)
        while traffic != "none" and not os.path.exists(f"began-{port}"):  # until then it may need the driver
            time.sleep(0.05)
        print(worker_info(2).pid, flush=True)
        if stall == "GIL":
            ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
        else:
            sys.stdin.readline()
        call.result()
        assert remote_call_fetch(abs, 2, -1) == 1 and worker_info(2).restarts == 0
"""
CUT = [("none", "no"), ("heartbeats", "no"), ("heartbeats", "suspended"), ("flood", "suspended")]
STALLED = [("none", "suspended"), ("heartbeats", "GIL"), ("flood", "GIL"), ("flood", "suspended")]


@pytest.mark.long
@pytest.mark.timeout(480)
def test_workers_leave_a_driver_that_is_cut_off_and_stay_with_one_that_is_stalled(network):
    """All cases at once, since each takes a minute."""
    network.cable("cable", "10.1.0.1/24", "10.1.0.2/24")
    cases = dict(enumerate(CUT + STALLED, start=9000))
    cut, stalled = list(cases)[: len(CUT)], list(cases)[len(CUT) :]

    def is_probing(port):
        sockets = subprocess.check_output([*network.node.prefix, "ss", "-tno", f"dport = :{port}"], text=True)
        return "persist" in sockets

    with contextlib.ExitStack() as stack:
        drivers = {port: stack.enter_context(network.start(DRIVER, port, *case, LEASE)) for port, case in cases.items()}
        runners = {port: int(driver.stdout.readline()) for port, driver in drivers.items()}
        for port, (_, stall) in cases.items():
            if stall == "suspended":
                os.kill(drivers[port].pid, signal.SIGSTOP)
        (network.folder / "go").touch()
        for port, (traffic, _) in cases.items():
            wait_until(lambda port=port, traffic=traffic: traffic != "flood" or is_probing(port), 60, "a full buffer")
        network.desk.drop_all_packets(cut)
        cut_at = time.monotonic()

        wait_until(lambda: not any(alive(runners[port]) for port in cut), BOUND, "the workers that are cut off to end")
        while time.monotonic() < cut_at + 8 * LEASE:
            assert [cases[port] for port in stalled if not alive(runners[port])] == []
            time.sleep(1)
        for port in stalled:
            os.kill(drivers[port].pid, signal.SIGCONT)
            drivers[port].communicate(b"\n")
            assert drivers[port].returncode == 0, cases[port]
        wait_until(lambda: not any(map(alive, runners.values())))

"""Large values go from host to host, and through the driver where they cannot."""

import os

import pytest

pytestmark = pytest.mark.timeout(200)

PORTS = """
        def ports(worker):
            return remote_call_fetch(lambda: [one.laddr.port for one in psutil.Process().net_connections("tcp")
                                              if one.status == "LISTEN"], worker)
"""
VALUE = """
        def make(mib):
            return np.arange(mib * MIB // 8)

        def is_right(handle, mib):
            return np.array_equal(handle.get(), make(mib))
"""
APART = """
        from tests.support.separate import SeparateDriver
        Cluster._make_driver = SeparateDriver
"""


def run(hosts, source, *, apart=False):
    done = hosts.run(APART * apart + PORTS + VALUE + source, timeout=180)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("apart", [False, True], ids=["here", "apart"])
def test_a_kept_value_goes_straight_and_a_port_opens_only_for_that(hosts, apart):
    hosts.lay(2)
    script = """
        holder, neighbour, far = start("n1", "n1", "n2")
        small, large = remote_keep(dict, holder, a=1), remote_keep(make, holder, 24)
        mixed = remote_keep(lambda: (share("inner"), bytes(3 * MIB), make(1), make(2)), holder)
        before = traffic("desk").sum()
        assert remote_call_fetch(small.get, far) == {"a": 1} and remote_call_fetch(is_right, neighbour, large, 24)
        assert ports(holder) == []

        assert remote_call_fetch(is_right, far, large, 24)
        remote_call_fetch(lambda: large.get().fill(7), holder)
        assert remote_call_fetch(lambda: large.get().__iadd__(1).max(), far) == 8
        assert remote_call_fetch(lambda: [mixed.get()[0].get(), *map(len, mixed.get()[1:])], far) == [
            "inner", 3 * MIB, MIB // 8, MIB // 4]
        assert traffic("desk").sum() - before < 1 and traffic("n2")[0] > 48
        assert len(ports(holder)) == 1 and ports(far) == []
        assert large.get().max() == 7
    """
    run(hosts, script, apart=apart)


def test_only_a_live_ticket_opens_the_port(hosts):
    hosts.lay(2)
    script = """
        from workers.client import transfers as wire
        from workers.protocol.handshake import Refused

        def read_and_note_the_ticket():
            greet, tickets = wire.greet, []
            wire.greet = lambda sock, ticket: tickets.append(ticket) or greet(sock, ticket)
            large.get()
            return tickets[0]

        def is_refused(ticket):
            try:
                with socket.create_connection(address) as sock:
                    return not wire.greet(sock, ticket)
            except Refused:
                return True

        holder, far = start("n1", "n2")
        large = remote_keep(make, holder, 2)
        used = remote_call_fetch(read_and_note_the_ticket, far)
        address = "10.5.0.1", ports(holder)[0]
        assert is_refused("a guess")
        while not is_refused(used):  # until the holder has heard that the transfer is over
            time.sleep(0.05)
        with socket.create_connection(address) as sock:
            sock.sendall(b"x" * 42)
            assert sock.recv(1) == b""
        before = traffic("desk").sum()
        assert remote_call_fetch(is_right, far, large, 2) and traffic("desk").sum() - before < 1
    """
    run(hosts, script)


def test_hosts_that_cannot_reach_each_other_use_the_driver_and_remember(hosts):
    hosts.lay(2)
    rules = "add table inet t; add chain inet t c { type filter hook input priority 0; };"
    hosts.named["n1"].run(f"nft '{rules} add rule inet t c ip saddr 10.5.0.2 counter drop'")
    script = """
        def dropped():
            return subprocess.check_output(["nsenter", f"-t{PIDS['n1']}", "-n", "nft", "list", "ruleset"])

        def tries_first(handle):
            before = dropped()
            assert remote_call_fetch(is_right, far, handle, 4)
            return dropped() != before

        holder, far = start("n1", "n2")
        kept, shared = remote_keep(make, holder, 4), share(make(4))
        assert remote_call_fetch(is_right, holder, shared, 4)
        assert tries_first(kept)
        assert not all(tries_first(kept) for _ in range(3)) and not tries_first(shared)
    """
    run(hosts, script)


@pytest.mark.parametrize("apart", [False, True], ids=["here", "apart"])
def test_shared_values_functions_and_included_files_leave_the_driver_once(hosts, apart):
    hosts.lay(3)
    script = """
        import contextlib, pathlib

        @contextlib.contextmanager
        def sent_once(mib):
            before = {host: traffic(host) for host in PIDS}
            yield
            moved = {host: traffic(host) - before[host] for host in PIDS}
            assert mib <= moved.pop("desk")[1] < 1.5 * mib, moved
            assert all(mib <= received < 1.5 * mib for received, _ in moved.values()), moved

        pathlib.Path("table").write_bytes(table := os.urandom(12 * MIB))
        with sent_once(12):
            workers = start("n1", "n1", "n2", "n3", include=["table"])
        assert all(pathlib.Path(host, "table").read_bytes() == table for host in ("n1", "n2", "n3"))

        with sent_once(16):
            assert all(on_each(workers, is_right, share(make(16)), 16))
        with sent_once(12):
            handle = share({"not an array": table})
            for worker in workers:  # one after another, so that each finds a copy which is at rest
                assert remote_call_fetch(lambda: len(handle.get()["not an array"]), worker) == len(table)
        with sent_once(8):
            assert on_each(workers, per_worker(lambda array: array.__iadd__(1)[0], make(8)).get) == [1] * 4

        grid, arrived, everyone = make(8), RemoteChannel(4), RemoteChannel()
        def item(at):
            arrived.put(my_id())
            everyone.peek()  # so that each worker gets one
            return grid[at], table[at]
        with sent_once(20):
            remote_do(lambda: everyone.put([arrived.take() for _ in workers]), 1)
            assert pmap(item, range(4), batch_size=1) == list(enumerate(table[:4]))
    """
    run(hosts, script, apart=apart)


@pytest.mark.parametrize("fate", ["killed", pytest.param("unplugged", marks=pytest.mark.long)])
def test_the_others_go_on_where_they_were_when_a_host_dies_midway(hosts, fate):
    hosts.lay(3, rate="40mbit")
    script = f"""
        def until_received(host, mib):
            while traffic(host)[0] < before[host][0] + mib:
                time.sleep(0.01)

        workers = start("n1", "n2", "n3")
        on_each(workers, make, 1)
        handle, before, reads = share(make(24)), {{host: traffic(host) for host in PIDS}}, []
        for worker, host in zip(workers, ("n1", "n2", "n3")):
            reads.append(remote_call(is_right, worker, handle, 24))
            until_received(host, 1)
        until_received("n3", 6)
        os.kill(worker_info(workers[1]).pid, 9) if {fate == "killed"} else run_on("n2", "ip link set eth0 down")
        assert reads[0].result() and reads[2].result()
        assert traffic("n3")[0] - before["n3"][0] < 29 and traffic("desk")[1] - before["desk"][1] < 29
        run_on("n2", "ip link set eth0 up")
    """
    run(hosts, script)


@pytest.mark.long
def test_a_host_that_is_cut_off_from_the_driver_holds_up_no_other(hosts):
    hosts.lay(2, rate="40mbit")
    script = """
        first, second = start("n1", "n2")
        handle, before = share(make(24)), {host: traffic(host) for host in PIDS}
        for worker, host in ((first, "n1"), (second, "n2")):
            read = remote_call(is_right, worker, handle, 24)
            while traffic(host)[0] < before[host][0] + 2:
                time.sleep(0.01)
        run_on("n1", "ip route add blackhole 10.5.0.100")
        assert read.result(120)
        run_on("n1", "ip route delete blackhole 10.5.0.100")
    """
    run(hosts, script)


def test_a_value_crosses_ssh_once(hosts, start_sshd):
    hosts.lay(2)
    configs = [str(start_sshd(prefix=hosts.named[f"n{n}"].prefix, address=f"10.5.0.{n}").config) for n in (1, 2)]
    script = f"""
        import sys
        from managers import SSHManager
        for config in {configs}:
            add_workers(SSHManager(["testhost"], ssh_config=config, python=sys.executable))
        before = traffic("desk")[1]
        assert all(on_each(worker_ids(), is_right, share(make(8)), 8))
        assert 8 <= traffic("desk")[1] - before < 12
    """
    run(hosts, script)


def test_a_named_cluster_spreads_its_files_and_sends_modules_ahead(hosts, tmp_path):
    hosts.lay(2)
    (tmp_path / "table").write_bytes(os.urandom(8 << 20))
    for number in range(30):
        (tmp_path / f"part{number}.py").write_text(f"import part{number + 1}" if number < 29 else "K = 29")
    script = """
        import part0, pathlib

        def questions():
            from workers.client.base import current
            asked, ask = [], (client := current()).ask
            client.ask = lambda request, *rest: asked.append(request) or ask(request, *rest)
            return __import__("part0") and __import__("part29").K, len(asked)

        os.environ["XDG_STATE_HOME"] = os.path.abspath("state")
        cluster = attach("hosts", lease=30)
        try:
            before = traffic("desk")[1]
            holder, far = start("n1", "n2", include=["table"])
            assert pathlib.Path("n1/table").read_bytes() == pathlib.Path("n2/table").read_bytes()
            cluster.saved["right"] = remote_call(is_right, far, remote_keep(make, holder, remote_call(abs, far, -8)), 8)
            cluster.saved["negated"] = remote_call(lambda x: not x, ANY, remote_call(time.sleep, holder, 0.2))
            assert cluster.saved["right"].result() and cluster.saved["negated"].result()
            assert 8 <= traffic("desk")[1] - before < 12
            value, count = remote_call_fetch(questions, far)
            assert value == 29 and count < 8, count
        finally:
            cluster.close()
    """
    run(hosts, script)

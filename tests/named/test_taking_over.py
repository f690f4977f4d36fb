"""A named cluster whose coordinator is killed."""

import os
import signal
import socket

import psutil
import pytest

from tests.support import alive, wait_until


@pytest.mark.slow
def test_a_successor_gets_the_workers_with_the_items_that_they_are_running(desk):
    source = """
        print([worker_info(worker).pid for worker in group])
        assert pmap(gated, range(12), name="map", batch_size=1) == [x * x for x in range(12)]
    """
    client = desk.begin(source)
    runners = client.stdout.readline()
    desk.wait_for(maps=[["map", 4, 12]])
    for _ in range(2):
        desk.kill_coordinator()
        assert client.wait(30) and "attach again to go on with it" in client.stderr.read()
        assert " dead " in desk.command("clusters")
        client = desk.begin(source)
        assert client.stdout.readline() == runners
    desk.open()
    assert "A new one takes over its 2 workers" in desk.finish(client).stderr
    assert [desk.runs(x) for x in range(12)] == [1] * 12


@pytest.mark.slow
def test_what_ends_while_there_is_no_coordinator_is_delivered_and_unsaved_calls_are_stopped(desk):
    source = """
        def large():
            note("large"), hold("gate"), print("printed meanwhile"), note("returning")
            return bytes(range(256)) * 100_000

        cluster.saved["future"] = remote_call(large, 2)
        cluster.saved["behind"] = remote_call(note, 2, "behind")
        cluster.saved["shared"], cluster.saved["channel"] = share("stored"), RemoteChannel()
        remote_call_fetch(lambda: (note("unsaved"), hold("never")), 3)
    """
    desk.begin(source)
    desk.await_runs("large", "unsaved")
    desk.kill_coordinator()
    desk.open()
    desk.await_runs("returning")
    source = """
        assert cluster.saved["future"].result() == bytes(range(256)) * 100_000 and cluster.saved["behind"].result() == 1
        assert "printed meanwhile" in worker_logs(2)
        assert remote_call_fetch(lambda handle: handle.get(), 3, cluster.saved["shared"]) == "stored"
        assert "earlier coordinator" in str(error_of(cluster.saved["channel"].take))
        assert [worker_info(worker).restarts for worker in group] == [0, 0]
    """
    desk.work(source)
    assert desk.runs("large") == 1


@pytest.mark.linux
@pytest.mark.slow
def test_only_a_call_that_cannot_be_saved_goes_past_the_supervisor(desk):
    source = """
        import concurrent.futures, signal
        def square(x): return x * x
        def large(): return note("large"), hold("gate"), note("returning"), bytes(20 << 20)

        supervisor = remote_call_fetch(os.getppid, 2)
        remote_call_fetch(square, 2, 2)  # the snapshot comes by way of the supervisor
        os.kill(supervisor, signal.SIGSTOP)
        try:
            assert remote_call_fetch(square, 2, 3) == 9
            assert not concurrent.futures.wait([future := remote_call(square, 2, 4)], timeout=0.2).done
        finally:
            os.kill(supervisor, signal.SIGCONT)
        assert future.result() == 16
        remote_call_fetch(large, 2)
    """
    desk.begin(source)
    desk.await_runs("large")
    desk.kill_coordinator()
    desk.open()
    desk.await_runs("returning")
    desk.work("assert remote_call_fetch(abs, 2, -1) == 1 and not worker_info(2).restarts")


@pytest.mark.slow
def test_an_item_that_needs_the_coordinator_waits_for_the_heir(desk):
    (desk.folder / "late.py").write_text("VALUE = 5")
    source = """
        data = share(100)
        def needy(x):
            note(x), hold("gate"), note(f"asks-{x}")
            if x:
                save_checkpoint(x)
            import late
            return late.VALUE + data.get() + x

        assert pmap(needy, range(2), name="map") == [105, 106]
    """
    desk.begin(source)
    desk.await_runs(0, 1)
    desk.kill_coordinator()
    desk.open()
    desk.await_runs("asks-0", "asks-1")
    desk.work("assert cluster.saved['map'].result() == [105, 106]")
    assert (desk.runs(0), desk.runs(1)) == (1, 1)


@pytest.mark.slow
def test_runners_and_workers_that_die_meanwhile_are_replaced(desk):
    source = """
        cluster = attach("scan")
        group = add_workers(LocalManager(3, replace=True), name="cpu")
        if len(sys.argv) == 1:
            everywhere(lambda: globals().update(offset=1))
            print(*(worker_info(worker).pid for worker in group))
            cluster.saved["once"] = remote_call(gated, 4, 99)
        got = pmap(lambda x: gated(x) + offset, range(4, 9), name="map", ignore=["everywhere"])
        assert got == [x * x + 1 for x in range(4, 9)]
        assert isinstance(cluster.saved["once"].exception(), WorkerLost) and list(group.wait(3)) == [2, 4, 5]
    """
    runners = [psutil.Process(int(pid)) for pid in desk.start(source).stdout.readline().split()]
    desk.await_runs(4, 5, 99)
    desk.kill_coordinator()
    for victim in (runners[0], runners[1].parent(), runners[2]):
        victim.kill()
    desk.open()
    desk.run(source, "again")
    assert desk.runs(99) == 1


@pytest.mark.slow
def test_a_runner_that_was_being_set_up_is_set_up_afresh(desk):
    source = """
        def set_up():
            global ready
            if note("set-up") > 2:
                hold("gate")
            ready = True

        everywhere(set_up)
        remote_call_fetch(os._exit, 2, 1)
    """
    desk.begin(source)
    wait_until(lambda: desk.runs("set-up") == 3)
    desk.kill_coordinator()
    desk.open()
    desk.work("assert remote_call_fetch(lambda: ready, 2)")
    assert desk.runs("set-up") == 4


@pytest.mark.slow
def test_workers_enforce_the_lease_themselves_and_a_stale_folder_still_gives_its_results(desk):
    source = """
        attach("scan", lease=2), add_workers(1, name="cpu")
        print(pmap(gated, range(6), name="map", batch_size=1), worker_ids())
    """
    client = desk.start(source)
    desk.wait_for(maps=[["map", 4, 6]])
    desk.kill_coordinator()
    client.wait(30)
    wait_until(lambda: not desk.processes())
    desk.open()
    again = desk.run(source)
    assert again.stdout == "[0, 1, 4, 9, 16, 25] [3]\n" and "but not its workers" in again.stderr
    assert [desk.runs(x) for x in range(6)] == [1, 1, 1, 1, 2, 1]


@pytest.mark.parametrize("flags", [[], ["--remove"]])
@pytest.mark.slow
def test_stop_ends_the_workers_of_a_dead_coordinator(desk, flags):
    desk.work("")
    desk.kill_coordinator()
    assert desk.processes()
    desk.command("stop", "scan", *flags)
    wait_until(lambda: not desk.processes())


@pytest.mark.slow
def test_a_coordinator_that_has_hung_up_but_is_not_quite_dead_is_taken_over(desk):
    import fcntl

    desk.run("attach('scan')")
    desk.kill_coordinator()
    address = "127.0.0.1", desk.claim["ports"][1]
    with open(desk.home / "coordinator.1", "r+") as claim, socket.create_server(address) as port:
        fcntl.flock(claim, fcntl.LOCK_EX)
        port.settimeout(60)
        client = desk.begin("print(pmap(abs, [-1]))")
        for _ in range(2):  # the second shows that it has seen the lock still held
            port.accept()[0].close()
    assert desk.finish(client).stdout == "[1]\n"


def test_a_coordinator_that_is_only_suspended_keeps_its_cluster(desk):
    desk.work("")
    os.kill(pid := desk.claim["pid"], signal.SIGSTOP)
    try:
        assert " serving " in desk.command("clusters")
        client = desk.begin("print(list(group))")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert desk.finish(client).stdout == "[2, 3]\n" and desk.claim["pid"] == pid


@pytest.mark.slow
def test_a_coordinator_that_finds_a_later_claim_makes_way(desk):
    desk.work("")
    claim = desk.claim
    (desk.home / "coordinator.2").write_bytes((desk.home / "coordinator.1").read_bytes())
    wait_until(lambda: not alive(claim["pid"]))
    assert desk.work("print(pmap(abs, [-1]), list(group))").stdout == "[1] [2, 3]\n"


@pytest.mark.slow
def test_a_damaged_result_is_named_and_computed_again(desk):
    source = "assert pmap(lambda x: note(x) and b'%d' % x * 500, range(3), name='map', batch_size=1)[1] == b'1' * 500"
    desk.work(source + "; cluster.close()")
    (log,) = desk.home.glob("results/*/*.records")
    log.write_bytes(log.read_bytes().replace(b"1" * 500, b"X" + b"1" * 499))
    assert "damaged" in desk.work(source).stderr
    assert [desk.runs(x) for x in range(3)] == [1, 2, 1]


@pytest.mark.slow
def test_a_retry_that_is_running_is_taken_over_too(desk):
    work = "pmap, lambda x: 1 / (note(x) - 1) and not hold('gate'), [0], name='map'"
    desk.begin(f"error_of({work}); error_of({work}, retries=1)")
    wait_until(lambda: desk.runs(0) == 2)
    desk.kill_coordinator()
    desk.open()
    assert desk.work("print(cluster.saved['map'].result())").stdout == "[True]\n" and desk.runs(0) == 2


def test_close_ends_the_workers_of_a_coordinator_that_has_just_died(desk):
    client = desk.begin("print(), input(), cluster.close()")
    client.stdout.readline()
    desk.kill_coordinator()
    client.communicate("\n", timeout=60)
    wait_until(lambda: not desk.processes())


@pytest.mark.slow
def test_a_worker_that_has_used_channels_can_use_those_of_the_heir(desk):
    source = """
        channel = RemoteChannel(50)
        remote_call_fetch(lambda: [channel.put(number) for number in range(50)], 2)
        assert remote_call_fetch(lambda: [channel.take() for _ in range(50)], 2) == list(range(50))
        assert worker_info(2).restarts == 0
    """
    desk.begin(source + "    note('used'), hold('never')")
    desk.await_runs("used")
    desk.kill_coordinator()
    desk.work(source)

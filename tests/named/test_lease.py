"""What keeps a cluster from ending with its lease, and what is left afterwards."""

import os
import textwrap

import psutil
import pytest

from tests.support import alive, wait_until

SHORT_LEASE = """
cluster = attach("scan", lease=1)
group = add_workers(2, name="cpu")
saved = cluster.saved
inbox = RemoteChannel()
"""
ONLY_WAITS = {
    "for a channel": "saved['all'] = remote_call(list, ANY, inbox)",
    "for room in a channel": "inbox.put(0); saved['all'] = remote_call(inbox.put, ANY, 1)",
    "behind others": "for n in range(5): saved[str(n)] = remote_call(inbox.take, ANY)",
    "through a call": "saved['all'] = remote_call(remote_call_fetch, 2, list, 3, inbox)",
    "through an inline call": "saved['all'] = remote_call(lambda: remote_call(list, 2, inbox).result(), 2)",
    "through a kept value": "saved['all'] = remote_call(remote_keep(list, 3, inbox).get, 2)",
    "as a gang": "saved['all'] = remote_gang(list, group, inbox)",
    "beside an idle thread": """
        import threading
        idle = lambda: threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        saved['all'] = remote_call(lambda: (idle(), inbox.take()), 2)
    """,
    "for a script, through a call": """
        ask = lambda: (hold("gate"), remote_call_fetch(abs, 1, 1))
        saved['all'] = remote_call(remote_call_fetch, 2, ask, 3)
    """,
}


def await_lease(desk):
    wait_until(lambda: not desk.processes())
    assert "which is its lease" in desk.log


def outlast_lease(desk):
    since = desk.claim["pulse"]
    wait_until(lambda: desk.claim["pulse"] > since + 3 or desk.claim["state"] != "serving")
    assert desk.claim["state"] == "serving"


@pytest.mark.slow
@pytest.mark.parametrize("how", ONLY_WAITS)
def test_work_that_only_waits_does_not_hold_the_lease(desk, how):
    desk.run(SHORT_LEASE + textwrap.dedent(ONLY_WAITS[how]))
    desk.open()
    await_lease(desk)


@pytest.mark.slow
@pytest.mark.parametrize(
    "feeder",
    [
        "remote_do(feed, 3)",
        "threading.Thread(target=feed).start()",
    ],
)
def test_work_that_waits_for_running_work_holds_the_lease(desk, feeder):
    source = f"""
        import threading
        def feed():
            while not os.path.exists("gate"):
                pass
            inbox.put(7)
        saved["item"] = remote_call(lambda: ({feeder}, inbox.take())[1], 2)
    """
    desk.run(SHORT_LEASE + textwrap.dedent(source))
    outlast_lease(desk)
    desk.open()
    await_lease(desk)
    assert desk.run("print(attach('scan').saved['item'].result())").stdout == "7\n"


@pytest.mark.slow
def test_a_saved_value_that_is_still_being_made_holds_the_lease(desk):
    desk.run(SHORT_LEASE + "saved['kept'] = remote_keep(gated, 2, 7)")
    outlast_lease(desk)
    desk.open()
    await_lease(desk)
    assert desk.run("print(attach('scan').saved['kept'].get())").stdout == "49\n"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "cluster.close()"])
def test_saved_channels_and_kept_values_outlive_their_workers(desk, ending):
    source = f"""
        import threading
        saved["failed"], saved["lock"] = remote_keep(divmod, 2, 1, 0), remote_keep(threading.Lock, 2)
        saved["nested"] = share(remote_keep(lambda: remote_keep(bytes, 3, 2 << 20), 2))
        saved["result"] = remote_call(lambda: inbox.put(1) or inbox, 2)
        saved["channel"] = channel = RemoteChannel(3)
        channel.put(channel), channel.put(remote_keep(my_id, 3)), channel.put(share("last")), channel.close()
        saved["result"].result(), saved["nested"].get().get().get(), remote_call_fetch(my_id, 3)
        {ending}
    """
    desk.run(SHORT_LEASE + textwrap.dedent(source))
    wait_until(lambda: not desk.processes())
    source = """
        saved = (cluster := attach("scan")).saved
        assert type(error_of(saved["failed"].get)) is ZeroDivisionError
        assert type(error_of(saved["lock"].get)) is WorkerLost
        assert saved["nested"].get().get().get() == bytes(2 << 20) and saved["result"].result().peek() == 1
        assert saved["channel"].take().take().get() == 3
        cluster.close()
    """
    desk.run(source)
    source = """
        channel = cluster.saved["channel"]
        assert remote_call_fetch(lambda: [one.get() for one in channel], ANY) == ["last"]
    """
    desk.work(source)
    desk.kill_coordinator()
    source = """
        assert type(error_of(cluster.saved["channel"].take)) is WorkerLost  # and not an item that was taken
        assert cluster.saved["result"].result().take() == 1
        cluster.saved.clear(), cluster.close()
    """
    desk.work(source)
    desk.run("attach('scan')")
    assert not list((desk.home / "contents").iterdir())


def test_the_relay_of_a_script_killed_with_its_janitor_ends_with_the_cluster(desk, start_sshd):
    sshd = start_sshd(env={"XDG_STATE_HOME": desk.state})
    client = desk.start(f"""
        attach("scan", via={sshd.host!r}, ssh_config={str(sshd.config)!r})
        note("attached"), hold("never")
    """)
    desk.await_runs("attached")
    (relay,) = [one for one in sshd.descendants() if "-ISc" in one.cmdline()]
    (janitor,) = [one for one in psutil.Process(client.pid).children() if one.cmdline()[-1].endswith("janitor.py")]
    janitor.kill()
    client.kill()
    wait_until(lambda: os.readlink(f"/proc/{relay.pid}/fd/0") == os.devnull, what="the relay to lose its login")
    assert alive(relay.pid)  # for all that it knows, only the login has broken
    desk.command("stop", "scan", "--via", sshd.host, "--ssh-config", sshd.config)
    wait_until(lambda: not alive(relay.pid), what="the relay to end")

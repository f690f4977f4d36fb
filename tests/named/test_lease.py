"""What keeps a cluster from ending with its lease, and what is left afterwards."""

import textwrap

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.heavy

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


@pytest.mark.parametrize("how", ONLY_WAITS)
def test_work_that_only_waits_does_not_hold_the_lease(desk, how):
    desk.run(SHORT_LEASE + textwrap.dedent(ONLY_WAITS[how]))
    desk.open()
    await_lease(desk)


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

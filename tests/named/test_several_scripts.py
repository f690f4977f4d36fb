"""Which script is id 1, when several are attached."""

import signal

import pytest

ASK = """
def ask(_=None):
    note("asking"), hold("gate")
    return remote_call_fetch(os.getpid, 1)

def through_another(_=None):
    return remote_call_fetch(ask, 5 - my_id())

saved = cluster.saved
"""
WORK = {
    "map": ("pmap(ask, [0], name='work')[0]", "saved['work'].result()[0]"),
    "nested in a map": ("pmap(through_another, [0], name='work')[0]", "saved['work'].result()[0]"),
    "call": ("saved.setdefault('work', remote_call(ask, ANY)).result()", "saved['work'].result()"),
    "nested before it is saved": (
        "saved.setdefault('work', (remote_call(through_another, ANY), hold('runs-asking'))[0]).result()",
        "saved['work'].result()",
    ),
    "gang": ("saved.setdefault('work', remote_gang(ask, group)).result()[0]", "saved['work'].result()[0]"),
    "kept value": ("saved.setdefault('work', remote_keep(ask, ANY)).get()", "saved['work'].get()"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WORK)
def test_id_1_is_the_script_that_made_the_work(desk, kind):
    maker = desk.begin(f"{ASK}assert {WORK[kind][0]} == os.getpid() == worker_info(1).pid")
    desk.await_runs("asking")
    desk.begin("'work' in cluster.saved and cluster.saved['work'], note('other'), hold('never')")
    desk.await_runs("other")
    desk.open()
    desk.finish(maker)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WORK)
def test_once_that_has_left_it_is_the_script_that_waits_for_the_work(desk, kind):
    maker = desk.begin(f"{ASK}{WORK[kind][0]}")
    desk.await_runs("asking")
    bystander = desk.begin("while 'work' not in cluster.saved: pass\nnote('other'), hold('never')")
    desk.await_runs("other")
    desk.wait_for(clients=2)  # or the count from before the bystander came would do below
    maker.kill()
    desk.wait_for(clients=1)
    desk.open()
    assert "has made a call to id 1 and no script waits for its result" in bystander.stderr.readline()
    desk.work(f"{ASK}assert {WORK[kind][1]} == os.getpid()")


@pytest.mark.slow
def test_a_call_of_a_script_that_has_left_does_not_run_in_another(desk):
    source = """
        def late():
            note("asking"), hold("gate")
            note(type(error_of(remote_call_fetch, os.getpid, 1)).__name__)
        remote_call_fetch(remote_do, 2, late, 3)
        cluster.saved["here"] = remote_keep(os.getpid, 1)
        cluster.saved["here"].get(), hold("never")
    """
    maker = desk.begin(source)
    desk.await_runs("asking")
    source = """
        while "here" not in cluster.saved: pass
        print(remote_call_fetch(cluster.saved["here"].get, 2), cluster.saved["here"].get())
        hold("runs-WorkerLost")
    """
    other = desk.begin(source)
    assert other.stdout.readline().split() == [str(maker.pid)] * 2
    desk.wait_for(clients=2)
    maker.kill()
    desk.wait_for(clients=1)
    desk.open()
    desk.finish(other)


@pytest.mark.slow
def test_a_suspended_script_that_holds_up_workers_is_named(desk):
    sleeper = desk.begin(f"{ASK}assert pmap(ask, range(2), name='work', batch_size=1) == [os.getpid()] * 2")
    desk.await_runs("asking")
    sleeper.send_signal(signal.SIGSTOP)
    desk.open()
    other = desk.begin("assert pmap(abs, [-1]) == [1]")
    assert f"process {sleeper.pid} on" in other.stderr.readline()
    sleeper.send_signal(signal.SIGCONT)
    desk.finish(sleeper), desk.finish(other)


def test_a_suspended_script_does_not_hold_up_the_work_of_others(desk):
    maker = desk.begin("note('maker'), hold('gate'); print(pmap(lambda _: __import__('numpy').ndim(0), [0], name='m'))")
    desk.await_runs("maker")
    sleeper = desk.begin("note('sleeper'), hold('never')")
    desk.await_runs("sleeper")
    sleeper.send_signal(signal.SIGSTOP)
    desk.open()
    assert desk.finish(maker).stdout == "[0]\n"

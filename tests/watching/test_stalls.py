"""A stall is told of once, and work that is long and even is not. The thresholds are shortened."""

import threading
import time

import pytest

from tests.support import wait_until
from tests.watching.support import spin, until_exists
from workers import ANY, Cluster, add_workers, pmap, remote_call
from workers.coordinator.watching import stalls
from workers.observe.notices import flush_notices


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "_INTERVAL", 0.1)
    monkeypatch.setattr(stalls, "_SHORTEST_STALL", 0.5)


@pytest.fixture
def said(capsys):
    parts = []

    def so_far():
        flush_notices()
        parts.append(capsys.readouterr().err)
        return "".join(parts)

    return so_far


def release_after_a_notice(said, gate):
    def watch():
        try:
            wait_until(lambda: "stalled" in said(), 40)
            time.sleep(0.5)  # in which it must not be said again
        finally:
            gate.touch()

    (watcher := threading.Thread(target=watch)).start()
    return watcher


def test_a_stuck_item_is_named_once(pair, said, tmp_path):
    def solve(index):
        if index == 31:
            until_exists(tmp_path / "go")

    watcher = release_after_a_notice(said, tmp_path / "go")
    pmap(solve, range(100))
    watcher.join()
    assert said().count("may have stalled") == 1
    assert "solve item 31 on worker" in said() and "in until_exists, called from test_stalls.py" in said()


@pytest.mark.slow
def test_a_stuck_call_among_quick_ones_is_named(pair, said, tmp_path):
    watcher = release_after_a_notice(said, tmp_path / "go")
    futures = [remote_call(until_exists, ANY, path) for path in [tmp_path / "go", *[tmp_path] * 5]]
    assert [future.result() for future in futures] == [None] * 6
    watcher.join()
    assert "until_exists may have stalled: 5 finished calls" in said()


@pytest.mark.slow
def test_long_and_even_work_stays_quiet(pair, said):
    pmap(time.sleep, [0.001] * 20)  # the same function was quick before
    pmap(time.sleep, [1.0] * 4)
    pmap(spin, [0.01] * 300, batch_size=100)
    assert "stalled" not in said()


@pytest.mark.slow
def test_with_nothing_to_compare_only_a_call_that_sleeps_and_is_waited_for_has_stalled(said, tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "_LONGEST_SLEEP", 0.7)
    with Cluster(liveness=4):  # the samples come with the heartbeats
        add_workers(2)
        service = remote_call(until_exists, 2, tmp_path / "go")
        remote_call(spin, 3, 2.5).result(60)
        assert "stalled" not in said()
        watcher = release_after_a_notice(said, tmp_path / "go")
        service.result()
        watcher.join()
    assert "until_exists may have stalled: no CPU was used" in said()

"""A large value that has not changed is held once and sent once. Yet each call has it as it is, and to itself."""

import gc

import numpy
import psutil
import pytest

from tests.support import run_script, wait_until
from workers import pmap, remote_call, remote_call_fetch, remote_keep

MB = 1 << 20


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "argument", "bytes", "frame"])
def test_it_crosses_once_over_calls_and_maps(tmp_path, kind):
    script = f"""
        import resource, socket, numpy, pandas
        from workers import *

        KIND = {kind!r}
        DATA = numpy.ones(1 << 20)
        DATA = DATA.tobytes() if KIND == "bytes" else pandas.DataFrame(DATA) if KIND == "frame" else DATA
        sizes = []

        def counting(send):
            def counted(*arguments):
                sizes.append(size := send(*arguments))
                return size
            return counted

        socket.socket.send, socket.socket.sendmsg = counting(socket.socket.send), counting(socket.socket.sendmsg)
        f, extra = (lambda n, data: len(data), [DATA]) if KIND == "argument" else (lambda n: len(DATA), [])
        with Cluster(), Executor(add_workers(2)) as executor:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            results = [future.result() for future in [executor.submit(f, n, *extra) for n in range(60)]]
            for _ in range(10):
                results += pmap(f, range(4), *[[one] * 4 for one in extra])
            assert results == [len(DATA)] * 100
            print(sum(sizes) / (8 << 20), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / (8 << 10))
    """
    copies_sent, copies_held = map(float, run_script(tmp_path, script).stdout.split())
    assert 1 <= copies_sent < 3 and copies_held < 8


@pytest.mark.slow
def test_a_change_in_place_is_seen_and_a_calls_own_is_not(either_coordinator, pair):
    data = numpy.zeros(MB)

    def spoil(_=None):
        seen = data[0], data[-1]
        data[:] = -1
        return seen

    futures = []
    for step in range(6):
        data[-1] = step // 2
        futures += [remote_call(spoil, worker) for worker in (2, 2, 3)]
    assert [future.result(60) for future in futures] == [(0, step // 2) for step in range(6) for _ in range(3)]
    assert [pmap(spoil, [0]) for _ in range(3)] == [[(0, 2)]] * 3


def test_a_copy_that_was_written_to_is_never_used_again(pair):
    data = numpy.zeros(MB)

    def look(place):
        total = data.sum()
        if place is not None:
            data[place] = 1
        return total

    places = [None, None, None, 0, None, None, MB - 1, None, MB // 2, 7, None, None, None]
    assert [remote_call_fetch(look, 2, place) for place in places] == [0] * len(places)


def test_so_it_is_for_an_argument(pair):
    data = numpy.zeros(MB)

    def spoil(array):
        array += 1
        return array[-1]

    for step in range(12):
        data[-1] = step // 3
        assert remote_call_fetch(spoil, 2, data) == step // 3 + 1
    data.flags.writeable = False
    assert [remote_call_fetch(lambda array: array.flags.writeable, 2, data) for _ in range(9)] == [False] * 9


@pytest.mark.linux
def test_an_argument_is_not_held_while_it_keeps_changing(pair):
    def is_held(array):
        return any("workers-" in one.path and one.size >= array.nbytes for one in psutil.Process().memory_maps())

    data = numpy.zeros(MB)
    for _ in range(6):
        data += 1.1
        assert not remote_call_fetch(is_held, 2, data)
    assert remote_call_fetch(is_held, 2, data)


@pytest.mark.slow
def test_many_kept_copies_stay_apart_and_use_few_descriptors(pair):
    data = numpy.zeros(MB // 8)

    def marked(number):
        data[0] = number
        return data

    kept = [remote_keep(marked, 2, number) for number in range(200)]
    assert remote_call_fetch(lambda: [one.get()[0] for one in kept], 2) == list(range(200))
    assert remote_call_fetch(lambda: psutil.Process().num_fds(), 2) < 150


@pytest.mark.linux
def test_the_snapshot_goes_with_the_value(pair):
    def host_copies():
        gc.collect()
        return sum("workers-" in one.path and one.size >= 8 * MB for one in psutil.Process().memory_maps())

    box = [numpy.ones(MB)]
    assert remote_call_fetch(lambda: box[0].sum(), 2) == MB
    assert remote_call_fetch(host_copies, 2) == 1
    box.clear()
    wait_until(lambda: remote_call_fetch(host_copies, 2) == 0)

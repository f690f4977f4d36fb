"""A call for a pool goes to its large inputs, but does not wait long for that."""

import numpy as np
import pytest

from tests.api.support import keep_busy
from workers import ANY, RemoteChannel, add_workers, my_id, remote_call, remote_call_fetch, remote_keep, share

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("either_coordinator")]


def where(*handles):
    return my_id()


class Model:
    def __init__(self, mib):
        self.layers = [{"weights": np.zeros(1 << 20, np.uint8)} for _ in range(mib)]


@pytest.mark.slow
def test_a_call_goes_to_the_worker_that_holds_most_of_its_inputs(cluster):
    add_workers(3)
    array, model, shared = remote_keep(bytes, 3, 2 << 20), remote_keep(Model, 4, 9), share(bytes(2 << 20))
    for worker in (3, 4):
        remote_call_fetch(my_id, worker)
    remote_call_fetch(lambda: len(shared.get()), 2)
    for _ in range(3):
        assert remote_call_fetch(where, ANY, array) == remote_call_fetch(lambda: where(array), ANY) == 3
        assert remote_call_fetch(where, ANY, array, model) == 4
        assert remote_call_fetch(where, [2, 3], array, model) == 3
        assert remote_call_fetch(where, ANY, shared) == 2


@pytest.mark.slow
def test_a_busy_holder_is_not_waited_for_long_even_if_it_waits_for_the_call(pair):
    array, gate = remote_keep(bytes, 2, 2 << 20), RemoteChannel()
    release = keep_busy(2)
    assert remote_call_fetch(where, ANY, array) == 3
    release()
    unmade = remote_keep(gate.take, 2)
    assert remote_call(lambda _: gate.put("made"), ANY, unmade).result() is None
    assert unmade.get() == "made"

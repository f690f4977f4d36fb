"""A call that waits for futures sees the script as it was when the call was made."""

import pytest

from tests.support import run_script

START = """
    import os
    from workers import *

    add_workers(3)
    gate, seen = RemoteChannel(), RemoteChannel()
"""


@pytest.mark.parametrize(
    "later",
    [
        "remote_call(look, 3, first).result",
        "remote_keep(look, 3, first).get",
        "remote_call(lambda handle: look(handle.get()), 3, old).result",
        "lambda: pmap(lambda n: look(old.get() if n else Model()), [0, 1], pool=[3])[1]",
    ],
)
def test_an_older_value_does_not_bring_back_older_classes_or_globals(tmp_path, later):
    source = f"""
    SCALE = 1

    class Model:
        rate = 1

        def scale(self):
            return SCALE

    def look(model):
        return Model.rate, model.rate, SCALE, model.scale(), model.added()

    first, old = remote_call(lambda: gate.take() or Model(), 2), share(Model())
    SCALE = Model.rate = 2
    Model.added = lambda self: SCALE
    read = {later}
    gate.put(None)
    assert read() == (2, 2, 2, 2, 2), read()
    """
    run_script(tmp_path, START + source)


def test_a_kept_value_still_brings_what_its_call_added_to_its_class(tmp_path):
    source = """
    class Model:
        def fit(self):
            Model.table = {"a": 1}
            return self

    kept = remote_keep(Model().fit, 2)
    assert remote_call_fetch(lambda: isinstance(model := kept.get(), Model) and model.table, 3) == {"a": 1}
    """
    run_script(tmp_path, START + source)


@pytest.mark.parametrize("call", ["remote_do", "remote_keep"])
def test_one_that_a_worker_made_keeps_its_state_after_the_script_has_moved_on(tmp_path, call):
    source = f"""
    import gc

    def outer():
        return {call}(lambda _: seen.put(os.environ["STAGE"]), 4, remote_call(gate.take, 3))

    os.environ["STAGE"] = "first"
    kept = remote_call_fetch(outer, 2)
    os.environ["STAGE"] = "second"
    assert [remote_call_fetch(os.getenv, worker, "STAGE") for worker in (2, 4)] == ["second"] * 2
    gc.collect()
    gate.put(None)
    assert seen.take(20) == "first"
    """
    run_script(tmp_path, START + source)

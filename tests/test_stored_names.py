"""Stored pickles name functions by the modules of the release that wrote them."""

import pickle

import pytest

import workers
from workers.protocol.parcel import function_named

_IN_THE_FIRST_RELEASE = {
    "driver.cluster": "Cluster",
    "driver.group": "WorkerGroup",
    "launching": "add_workers remove_workers",
    "parallel.calls": "remote_call remote_call_fetch remote_do",
    "parallel.channel": "RemoteChannel",
    "parallel.checkpoints": "item_seed load_checkpoint save_checkpoint should_stop time_left",
    "parallel.everywhere": "everywhere",
    "parallel.executor": "Executor",
    "parallel.handles": "per_worker remote_keep share",
    "parallel.maps": "pimap pmap preduce",
    "parallel.pool": "ANY WorkerPool",
    "parallel.roster": "interrupt my_id worker_ids worker_info worker_logs",
}
_IN_0504D45 = {
    "api.attaching": "attach",
    "api.executor": "Executor",
    "api.gang": "remote_gang",
    "api.watching": "report worker_stacks",
    "node.start": "start_worker",
}


@pytest.mark.parametrize(("module", "names"), [*_IN_THE_FIRST_RELEASE.items(), *_IN_0504D45.items()])
def test_public_names_load_from_their_former_modules(module, names):
    for name in names.split():
        assert pickle.loads(function_named(f"workers.{module}", name)) is getattr(workers, name)


def test_a_module_that_never_was_is_refused():
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(function_named("workers.parallel.nothing", "f"))

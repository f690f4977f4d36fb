"""Call Python functions on workers: on a laptop, over SSH, or on a scheduler's nodes."""

import os as _os
import sys as _sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from workers.context import current as _current
from workers.version import VERSION as _VERSION

if TYPE_CHECKING:
    from workers.driver.cluster import Cluster as Cluster
    from workers.driver.group import WorkerGroup as WorkerGroup
    from workers.errors import CallTimeout as CallTimeout
    from workers.errors import ChannelClosed as ChannelClosed
    from workers.errors import LaunchError as LaunchError
    from workers.errors import RemoteError as RemoteError
    from workers.errors import Requeue as Requeue
    from workers.errors import WorkerLost as WorkerLost
    from workers.errors import WorkersError as WorkersError
    from workers.jobs.registry import Registry as Registry
    from workers.launching import add_workers as add_workers
    from workers.launching import remove_workers as remove_workers
    from workers.node.start import start_worker as start_worker
    from workers.parallel.calls import remote_call as remote_call
    from workers.parallel.calls import remote_call_fetch as remote_call_fetch
    from workers.parallel.calls import remote_do as remote_do
    from workers.parallel.channel import RemoteChannel as RemoteChannel
    from workers.parallel.checkpoints import item_seed as item_seed
    from workers.parallel.checkpoints import load_checkpoint as load_checkpoint
    from workers.parallel.checkpoints import save_checkpoint as save_checkpoint
    from workers.parallel.checkpoints import should_stop as should_stop
    from workers.parallel.checkpoints import time_left as time_left
    from workers.parallel.everywhere import everywhere as everywhere
    from workers.parallel.executor import Executor as Executor
    from workers.parallel.handles import per_worker as per_worker
    from workers.parallel.handles import remote_keep as remote_keep
    from workers.parallel.handles import share as share
    from workers.parallel.maps import pimap as pimap
    from workers.parallel.maps import pmap as pmap
    from workers.parallel.maps import preduce as preduce
    from workers.parallel.pool import ANY as ANY
    from workers.parallel.pool import WorkerPool as WorkerPool
    from workers.parallel.roster import interrupt as interrupt
    from workers.parallel.roster import my_id as my_id
    from workers.parallel.roster import worker_ids as worker_ids
    from workers.parallel.roster import worker_info as worker_info
    from workers.parallel.roster import worker_logs as worker_logs

# Each name is imported on first use: a worker loads no driver, and a driver no worker.
_HOMES = {
    "ANY": "parallel.pool",
    "CallTimeout": "errors",
    "ChannelClosed": "errors",
    "Cluster": "driver.cluster",
    "Executor": "parallel.executor",
    "LaunchError": "errors",
    "Registry": "jobs.registry",
    "RemoteChannel": "parallel.channel",
    "RemoteError": "errors",
    "Requeue": "errors",
    "WorkerGroup": "driver.group",
    "WorkerLost": "errors",
    "WorkerPool": "parallel.pool",
    "WorkersError": "errors",
    "add_workers": "launching",
    "everywhere": "parallel.everywhere",
    "interrupt": "parallel.roster",
    "item_seed": "parallel.checkpoints",
    "load_checkpoint": "parallel.checkpoints",
    "my_id": "parallel.roster",
    "per_worker": "parallel.handles",
    "pimap": "parallel.maps",
    "pmap": "parallel.maps",
    "preduce": "parallel.maps",
    "remote_call": "parallel.calls",
    "remote_call_fetch": "parallel.calls",
    "remote_do": "parallel.calls",
    "remote_keep": "parallel.handles",
    "remove_workers": "launching",
    "save_checkpoint": "parallel.checkpoints",
    "share": "parallel.handles",
    "should_stop": "parallel.checkpoints",
    "start_worker": "node.start",
    "time_left": "parallel.checkpoints",
    "worker_ids": "parallel.roster",
    "worker_info": "parallel.roster",
    "worker_logs": "parallel.roster",
}
__all__ = sorted(_HOMES)
__version__ = _VERSION


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workers' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"workers.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


_current.make_default = lambda: import_module("workers.driver.cluster").default_hub()
if "WORKERS_PATIENCE" not in _os.environ:  # which a launch sets: a worker has no script to watch
    import_module("workers.state.watcher").watcher.start(_sys._getframe())

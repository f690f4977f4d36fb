"""Call Python functions on workers: on a laptop, over SSH, or on a scheduler's nodes."""

import os as _os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from workers import stored_names as _stored_names
from workers.client.base import current as _current
from workers.version import VERSION as _VERSION

if TYPE_CHECKING:
    from workers.api.attach import attach as attach
    from workers.api.calls import remote_call as remote_call
    from workers.api.calls import remote_call_fetch as remote_call_fetch
    from workers.api.calls import remote_do as remote_do
    from workers.api.calls import remote_gang as remote_gang
    from workers.api.channel import RemoteChannel as RemoteChannel
    from workers.api.checkpoints import item_seed as item_seed
    from workers.api.checkpoints import load_checkpoint as load_checkpoint
    from workers.api.checkpoints import save_checkpoint as save_checkpoint
    from workers.api.checkpoints import should_stop as should_stop
    from workers.api.checkpoints import time_left as time_left
    from workers.api.cluster import Cluster as Cluster
    from workers.api.everywhere import everywhere as everywhere
    from workers.api.group import WorkerGroup as WorkerGroup
    from workers.api.handles import per_worker as per_worker
    from workers.api.handles import remote_keep as remote_keep
    from workers.api.handles import share as share
    from workers.api.launching import add_workers as add_workers
    from workers.api.launching import remove_workers as remove_workers
    from workers.api.maps import pimap as pimap
    from workers.api.maps import pmap as pmap
    from workers.api.maps import preduce as preduce
    from workers.api.maps import remote_map as remote_map
    from workers.api.needs import Needs as Needs
    from workers.api.pool import WorkerPool as WorkerPool
    from workers.api.roster import interrupt as interrupt
    from workers.api.roster import my_id as my_id
    from workers.api.roster import report as report
    from workers.api.roster import worker_ids as worker_ids
    from workers.api.roster import worker_info as worker_info
    from workers.api.roster import worker_logs as worker_logs
    from workers.api.roster import worker_stacks as worker_stacks
    from workers.api.where import ANY as ANY
    from workers.errors import CallTimeout as CallTimeout
    from workers.errors import ChannelClosed as ChannelClosed
    from workers.errors import LaunchError as LaunchError
    from workers.errors import RemoteError as RemoteError
    from workers.errors import Requeue as Requeue
    from workers.errors import StaleResults as StaleResults
    from workers.errors import WorkerLost as WorkerLost
    from workers.errors import WorkersError as WorkersError
    from workers.files.command import Command as Command
    from workers.files.file import File as File
    from workers.integrations.executor import Executor as Executor
    from workers.jobs.registry import Registry as Registry
    from workers.worker.file_reads import uses_file as uses_file
    from workers.worker.start import start_worker as start_worker

# Each name is imported on first use: a worker loads no driver, and a driver no worker.
_HOMES = {
    "ANY": "api.where",
    "CallTimeout": "errors",
    "ChannelClosed": "errors",
    "Cluster": "api.cluster",
    "Command": "files.command",
    "Executor": "integrations.executor",
    "File": "files.file",
    "LaunchError": "errors",
    "Needs": "api.needs",
    "Registry": "jobs.registry",
    "RemoteChannel": "api.channel",
    "RemoteError": "errors",
    "Requeue": "errors",
    "StaleResults": "errors",
    "WorkerGroup": "api.group",
    "WorkerLost": "errors",
    "WorkerPool": "api.pool",
    "WorkersError": "errors",
    "add_workers": "api.launching",
    "attach": "api.attach",
    "everywhere": "api.everywhere",
    "interrupt": "api.roster",
    "item_seed": "api.checkpoints",
    "load_checkpoint": "api.checkpoints",
    "my_id": "api.roster",
    "per_worker": "api.handles",
    "pimap": "api.maps",
    "pmap": "api.maps",
    "preduce": "api.maps",
    "remote_call": "api.calls",
    "remote_call_fetch": "api.calls",
    "remote_do": "api.calls",
    "remote_gang": "api.calls",
    "remote_keep": "api.handles",
    "remote_map": "api.maps",
    "remove_workers": "api.launching",
    "report": "api.roster",
    "save_checkpoint": "api.checkpoints",
    "share": "api.handles",
    "should_stop": "api.checkpoints",
    "start_worker": "worker.start",
    "time_left": "api.checkpoints",
    "uses_file": "worker.file_reads",
    "worker_ids": "api.roster",
    "worker_info": "api.roster",
    "worker_logs": "api.roster",
    "worker_stacks": "api.roster",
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


_current.make_default = lambda: import_module("workers.api.cluster").default_driver()
_stored_names.install()
# A worker has no script to watch. A launch sets this variable, and leaves the watcher out of the code that it sends.
if "WORKERS_PATIENCE" not in _os.environ and _os.path.exists(_os.path.join(__path__[0], "snapshot", "taking")):
    import_module("workers.snapshot.taking.watcher").watcher.start()

"""Managers say where workers run and how they are started."""

from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from warnings import warn

from managers import exports

if TYPE_CHECKING:
    from managers.base import ClusterManager as ClusterManager
    from managers.external import ExternalManager as ExternalManager
    from managers.flux import FluxManager as FluxManager
    from managers.gridengine import GridEngineManager as GridEngineManager
    from managers.hpcpack import HPCPackManager as HPCPackManager
    from managers.htcondor import HTCondorManager as HTCondorManager
    from managers.launch import Ending as Ending
    from managers.launch import Launch as Launch
    from managers.launch import ManagerError as ManagerError
    from managers.launch import Request as Request
    from managers.launch import State as State
    from managers.launch import Status as Status
    from managers.local import LocalManager as LocalManager
    from managers.lookup import find_manager as find_manager
    from managers.lsf import LSFManager as LSFManager
    from managers.mpi import MPIManager as MPIManager
    from managers.pbs import PBSManager as PBSManager
    from managers.queues import from_queue as from_queue
    from managers.slurm import SlurmManager as SlurmManager
    from managers.ssh import SSHManager as SSHManager

__all__ = sorted(exports.MODULES)

# Python's own message for the import that is about to fail would not say whose name was taken.
if (_found := find_spec("workers")) and _found.origin and not _found.submodule_search_locations:
    warn(f"{_found.origin} hides the `workers` package of hpc-workers. Rename that file.", stacklevel=2)


def __getattr__(name: str) -> Any:
    if name in exports.MODULES:
        return exports.load(name)
    if name[:1].isupper():  # anything else is a submodule about to be imported, or a tool's probe
        with suppress(LookupError):
            return exports.load("find_manager")(name)
    raise AttributeError(f"module 'managers' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

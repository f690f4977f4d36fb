"""The names that `managers` exports. Each is imported on first use, so a script pays only for those that it uses."""

from importlib import import_module
from typing import Any

MODULES = {
    "ClusterManager": "base",
    "Ending": "launch",
    "ExternalManager": "external",
    "FluxManager": "flux",
    "GridEngineManager": "gridengine",
    "HPCPackManager": "hpcpack",
    "HTCondorManager": "htcondor",
    "LSFManager": "lsf",
    "Launch": "launch",
    "LocalManager": "local",
    "MPIManager": "mpi",
    "ManagerError": "launch",
    "PBSManager": "pbs",
    "Request": "launch",
    "SSHManager": "ssh",
    "SlurmManager": "slurm",
    "State": "launch",
    "Status": "launch",
    "find_manager": "lookup",
    "from_queue": "queues",
}


def load(name: str) -> Any:
    return getattr(import_module(f"managers.{MODULES[name]}"), name)

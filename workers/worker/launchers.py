"""`srun` and `mpiexec` in a call stay on that call's CPUs. Left alone, they would spread over the whole job."""

import contextlib
import functools
import os
import shutil
import sys

from workers.snapshot import cache

# The user's own flags come later, and so win. In another job, as of workers that a call adds, it is the real one.
_SRUN = b"""#!/bin/sh
[ "$SLURM_JOB_ID" = "$WORKERS_SRUN_JOB" ] || exec "$WORKERS_SRUN" "$@"
unset SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_DISTRIBUTION
set -- --task-prolog="${0%/*}/bind" $WORKERS_SRUN_FLAGS "$@"
exec "$WORKERS_SRUN" --overlap --overcommit --whole --cpu-bind=none "$@"
"""
# --cpu-bind has one list for all nodes. So each task is bound by its prolog, whose parent it is.
_BIND = b"""#!/bin/sh
for pair in $WORKERS_CORES; do
    [ "${pair%=*}" != "$SLURMD_NODENAME" ] || taskset -p -c "${pair#*=}" $PPID >/dev/null 2>&1
done
exit 0
"""
# In place of ssh: it has a worker that the call holds on that host run the command. See `holding`.
_AGENT = b"""#!/bin/sh
while case $1 in -*) true ;; *) false ;; esac; do shift; done
asked=$WORKERS_AGENT/$$
mkfifo "$asked.answer" && printf '%s\\0' "$@" >"$asked" && echo $$ >"$WORKERS_AGENT/requests" || exit 255
{ read -r code && cat >&2; } <"$asked.answer"
exit "${code:-255}"
"""
_MPI = {
    "HYDRA_RMK": "user",
    "HYDRA_LAUNCHER": "fork",
    **{f"{prefix}_MCA_ras": "^slurm,gridengine,lsf,pbs,tm" for prefix in ("PRTE", "OMPI")},
    # Open MPI would bind every call's ranks to the host's first cores.
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}
"""The variables that keep `mpiexec` on a call's CPUs, for MPICH and for Open MPI both before and since version 5."""


def confine() -> None:
    """Confine `srun` and `mpiexec` to this worker's own CPUs. What the user has set stays."""
    if sys.platform == "win32":
        return
    for name, value in _MPI.items():
        os.environ.setdefault(name, value)
    is_in_step = os.environ.get("SLURM_STEP_ID", "").isdecimal()  # a batch script's is negative, where it has one
    # In an array's element, a newer srun would give each of its tasks all the CPUs that the worker asked for.
    is_slurms = is_in_step or os.environ.get("WORKERS_OWN_JOB", "none") == os.environ.get("SLURM_JOB_ID")
    if is_slurms and (srun := os.environ.get("WORKERS_SRUN") or shutil.which("srun")):
        with contextlib.suppress(OSError):
            path = f"{scripts()}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
            os.environ.update(WORKERS_SRUN=srun, WORKERS_SRUN_JOB=os.environ.get("SLURM_JOB_ID", ""), PATH=path)
            os.environ.update(for_srun({node_name(): 1}, {node_name(): cores()}))


def for_srun(ranks: dict[str, int], cores: dict[str, list[int]]) -> dict[str, str]:
    """The variables that tell the `srun` wrapper where tasks go. `ranks` and `cores` are both by node."""
    nodes = [node for node, count in ranks.items() for _ in range(count)]
    where = (
        f"--distribution=arbitrary --nodelist={','.join(nodes)}"
        if len(ranks) > 1
        else f"--nodes=1 --nodelist={nodes[0]}"
    )
    return {
        "WORKERS_SRUN_FLAGS": f"--ntasks={len(nodes)} {where}",
        "WORKERS_CORES": " ".join(f"{node}={','.join(map(str, numbers))}" for node, numbers in cores.items()),
    }


def for_mpi(ranks: dict[str, int], folder: str) -> dict[str, str]:
    """The variables that tell `mpiexec` where ranks go. Writes the lists of hosts into `folder`."""
    for name, form in (("mpich", "{}:{}\n"), ("openmpi", "{} slots={}\n")):
        with open(os.path.join(folder, name), "w") as file:
            file.writelines(
                form.format("localhost" if len(ranks) == 1 else node, count) for node, count in ranks.items()
            )
    found = {"HYDRA_HOST_FILE": f"{folder}/mpich"}
    found |= dict.fromkeys(("PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"), f"{folder}/openmpi")
    if len(ranks) > 1:
        agent = f"{scripts()}/agent"
        found |= {"WORKERS_AGENT": folder, "HYDRA_LAUNCHER": "rsh", "HYDRA_LAUNCHER_EXEC": agent}
        found |= {"PRTE_MCA_plm": "ssh", "PRTE_MCA_plm_ssh_agent": agent, "PRTE_MCA_plm_ssh_no_tree_spawn": "1"}
        found |= {"OMPI_MCA_plm": "rsh", "OMPI_MCA_plm_rsh_agent": agent, "OMPI_MCA_plm_rsh_no_tree_spawn": "1"}
    return found


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename if sys.platform != "win32" else ""


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


@functools.cache
def scripts() -> str:
    """The folder of the wrapper scripts. It has the same name on every node that has the same home."""
    files = {"srun": _SRUN, "bind": _BIND, "agent": _AGENT}
    folder = cache.unpack(f"launchers-{cache.digest(files)}", files)
    for name in files:
        os.chmod(os.path.join(folder, name), 0o700)
    return folder

"""What each of a job's tasks does before its worker: shell lines, and several workers to a GPU."""

import socket
from dataclasses import replace

from managers.launch import Launch, Status
from managers.units import LONGEST_DEFAULT_WARNING

# Several workers to a GPU. Slurm gives out whole GPUs, so each task gets one, and starts its workers itself.


def task_lines(workers: int, per_task: int) -> str:
    """Shell lines that give a task its share of the workers.

    They follow those that give it its own slot and rank. The last task takes the workers that are left.
    """
    return f"""\
_w_left=$(({workers} - (WORKERS_SLOT + ${{WORKERS_ARRAY_INDEX:-0}}) * {per_task}))
export WORKERS_COUNT=$((_w_left < {per_task} ? _w_left : {per_task}))
export WORKERS_SLOT=$((WORKERS_SLOT * {per_task})) WORKERS_LOCAL_RANK=$((WORKERS_LOCAL_RANK * {per_task}))"""


class SharedTasks(Launch):
    """A launch of tasks, counted in workers."""

    def __init__(self, tasks: Launch, count: int, per_task: int) -> None:
        self.job_id, self.count, self.command = tasks.job_id, count, tasks.command
        self._tasks, self._per_task = tasks, per_task

    def status(self) -> Status:
        status = self._tasks.status()
        slots = (slot for slot in range(self.count or 0) if slot // self._per_task in status.exited)
        return replace(status, exited=frozenset(slots))

    def output(self) -> str:
        return self._tasks.output()

    def cancel(self) -> None:
        self._tasks.cancel()

    def expect_change(self) -> None:
        self._tasks.expect_change()

    def is_cut_off(self) -> bool:
        return self._tasks.is_cut_off()

    def dial(self, host: str, port: int, timeout: float) -> socket.socket:
        return self._tasks.dial(host, port, timeout)


# Shell lines that run in each of a job's tasks, before its worker.

# Tasks that all see the node's GPUs get equal shares. Those that Slurm has bound to their own keep them.
_GRANT = """\
export WORKERS_SLOT="${SLURM_PROCID:-0}" WORKERS_LOCAL_RANK="${SLURM_LOCALID:-0}"
export WORKERS_CPUS="${SLURM_CPUS_PER_TASK:-1}" WORKERS_OWN_JOB="$SLURM_JOB_ID"
_w_count() { echo "$1" | tr , '\\n' | grep -c .; }
case "${SLURM_GPUS_PER_TASK:+gpu}$SLURM_TRES_PER_TASK,$SLURM_TRES_BIND,${SLURM_GPU_BIND:+gpu:$SLURM_GPU_BIND}" in
    *gpu:none | *gpu:none,*) _w_bound= ;;
    *gpu*) _w_bound=yes ;;
    *) _w_bound= ;;
esac
_w_devices=${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-${HIP_VISIBLE_DEVICES:-$ZE_AFFINITY_MASK}}}
if [ -n "$_w_devices" -a -z "$_w_bound" ]; then
    _w_gpus=$(($(_w_count "$_w_devices") / $(_w_count "${SLURM_GTIDS:-0}")))
    [ $_w_gpus = 0 ] || export WORKERS_GPUS=$_w_gpus
fi"""

# A step's workers are not one parallel program, which libraries would conclude from the number of tasks. And they
# hold all the job's CPUs and memory, so an srun that a call starts has to share those, with a binding of its own.
# From 26.05 a batch script has a step id too, below 0.
_ON_ITS_OWN = """\
if [ "${SLURM_STEP_ID:--1}" -ge 0 ] 2>/dev/null; then
    [ "$SLURM_MPI_TYPE" != none ] || unset SLURM_MPI_TYPE
    [ -z "$WORKERS_MPI_TYPE" ] || export SLURM_MPI_TYPE="${SLURM_MPI_TYPE:-$WORKERS_MPI_TYPE}"
    unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_EXCLUSIVE SLURM_MEM_PER_CPU
    unset SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_VERBOSE
    export SLURM_OVERLAP=1
fi"""

VARIABLES = f"{_GRANT}\n{_ON_ITS_OWN}"

HELPER_STEP = ("--overlap", "--mem=0", "--gres=none", "--cpu-bind=none", "--nodes=1", "--ntasks=1", "--quiet")
"""srun's flags for one small task that takes no resources from the job's own."""

# Nothing follows SIGTERM but the kill, and Slurm would wait for this step before it lets the job end.
PRINT_WARNINGS = (
    "for s in USR1 USR2; do trap \"echo SIG$s\" $s; done; trap 'echo SIGTERM; kill -KILL $!; exit 0' TERM; "
    "exec 3<&0; (trap '' TERM USR1 USR2; read _ <&3) & until wait; do :; done"
)


def deadline_from_slurm(warn_before: float | None) -> str:
    """Shell lines that take the deadline from Slurm 23.02 or later. Our own guess misses the limits of a QOS."""
    tenth = f"$(((SLURM_JOB_END_TIME - $(date +%s)) / 10)); _w_most={LONGEST_DEFAULT_WARNING:g}"
    chosen = "$((_w_tenth < _w_most ? _w_tenth : _w_most))" if warn_before is None else f"{warn_before:g}"
    export = f'export WORKERS_DEADLINE="$SLURM_JOB_END_TIME" WORKERS_WARN_BEFORE="{chosen}"'
    return f'if [ -n "$SLURM_JOB_END_TIME" ]; then\n    _w_tenth={tenth}\n    {export}\nfi'

"""Why a job of workers is ending, from all that is known of it. One look at the queue often does not tell."""

import re
from collections.abc import Callable
from dataclasses import replace

from managers.base import ClusterManager
from managers.batch import JobInfo
from managers.launch import Ending, State, Status
from managers.script import explain_exit
from managers.slurm import reports

_IMPOSED = (Ending.PREEMPTED, Ending.REQUEUED, Ending.NODE_FAILURE, Ending.TIME_LIMIT)


def diagnose(info: JobInfo, before: JobInfo, output: Callable[[], str], node_states: Callable[[str], str]) -> Status:
    status, earlier = info.status, before.status.ending if before.status.ending in _IMPOSED else None
    if not isinstance(info, reports.SlurmJobInfo):
        # An array element that is cancelled while it waits vanishes at once.
        return replace(status, ending=Ending.CANCELLED) if before.status.state is State.QUEUED else status
    if before.status.state is State.QUEUED and status.state is not State.QUEUED:
        earlier = None  # that was about its previous run
    if info.restarts and (status.state is State.QUEUED or info.completing) and status.ending is not Ending.NEVER_STARTS:
        if info.restarts > before.restarts:
            # A requeue wipes its cause from the job's record.
            down = before.node and re.search(r"down|fail|\*", node_states(before.node))
            earlier = earlier or (Ending.NODE_FAILURE if down else Ending.REQUEUED)
        if earlier is Ending.REQUEUED and Ending.PREEMPTED in (status.ending, reports.announced_ending(output())):
            earlier = Ending.PREEMPTED
        if earlier:
            return Status(status.state, f"requeued by Slurm: {status.reason}", earlier)
    if status.state in (State.QUEUED, State.UNKNOWN):
        return status
    stopping = (status.state is State.ENDED or info.completing) and info.restarts == before.restarts
    if stopping and earlier and status.ending in (None, Ending.EXITED):
        return replace(status, ending=earlier)
    if info.completing and status.ending is None:
        # Slurm gives a reason for every other cause, and workers exit cleanly only when the driver lets them go.
        return replace(status, ending=Ending.CANCELLED)
    if info.tasks > 1 and not info.restarts:
        return with_messages(replace(status, exited=before.status.exited), output())
    return status


def with_task_exits(status: Status, output: str, manager: ClusterManager) -> Status:
    """While the job runs on, only srun's messages tell the exit codes by which a script says what went wrong."""
    codes = re.findall(r"^srun: error: .* Exited with exit code (\d+)", output, re.MULTILINE)
    meaning, fix = explain_exit(manager, int(codes[0])) if codes and not status.ending else ("", "")
    return replace(status, reason=f"{status.reason}, a task had {meaning}", fix=fix) if fix else status


def with_messages(status: Status, output: str) -> Status:
    """Add what srun has printed."""
    if nodes := reports.failed_nodes(output):
        status = replace(status, reason=f"{status.reason}, node failure on {','.join(nodes)}")
    if status.ending is Ending.EXITED and reports.ran_out_of_memory(output):
        status = replace(status, ending=Ending.OUT_OF_MEMORY, fix=reports.MEMORY_FIX)
    if status.ending in (None, Ending.EXITED):
        status = replace(status, ending=reports.announced_ending(output) or status.ending)
    return replace(status, exited=status.exited | reports.exited_tasks(output))

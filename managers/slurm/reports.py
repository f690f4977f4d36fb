"""What Slurm says about a job, and why the job is ending. Plain functions of text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from managers.base import ClusterManager
from managers.batch import JobInfo
from managers.launch import Ending, State, Status
from managers.script import explain_exit
from managers.units import parse_duration

# What Slurm says about a job, in squeue's table and in srun's messages. Plain functions of text.

# The name comes last because it may hold the separator.
_FIELDS = (
    *("ArrayJobID", "ArrayTaskID", "JobID", "State", "Reason", "exit_code", "RestartCnt", "PreemptTime"),
    *("NodeList", "BatchHost", "StartTime", "TimeLeft", "NumTasks", "cpus-per-task", "Partition", "Name"),
)
SQUEUE_FORMAT = ":|,".join(_FIELDS) + ":"

_WAITING = {
    *("PENDING", "CONFIGURING", "EXPEDITING", "POWER_UP_NODE", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
    *("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD"),
}
_STARTED = {"RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT", "STOPPED", "SUSPENDED"}
_ENDING_OF_STATE = {
    "BOOT_FAIL": Ending.NODE_FAILURE,
    "CANCELLED": Ending.CANCELLED,
    "COMPLETED": Ending.EXITED,
    "DEADLINE": Ending.TIME_LIMIT,
    "FAILED": Ending.EXITED,
    "NODE_FAIL": Ending.NODE_FAILURE,
    "OUT_OF_MEMORY": Ending.OUT_OF_MEMORY,
    "PREEMPTED": Ending.PREEMPTED,
    "TIMEOUT": Ending.TIME_LIMIT,
}
# COMPLETING hides the state, but not the reason.
_ENDING_OF_REASON = {
    "JobLaunchFailure": Ending.EXITED,
    "NodeDown": Ending.NODE_FAILURE,
    "NonZeroExitCode": Ending.EXITED,
    "OutOfMemory": Ending.OUT_OF_MEMORY,
    "RaisedSignal": Ending.EXITED,
    "TimeLimit": Ending.TIME_LIMIT,
}
_ENDING_OF_MESSAGE = {
    r"\*\*\* .* DUE TO TIME LIMIT": Ending.TIME_LIMIT,
    r"\*\*\* .* DUE TO PREEMPTION": Ending.PREEMPTED,
    r"\*\*\* .* DUE TO JOB REQUEUE": Ending.REQUEUED,
    r"\*\*\* .* DUE TO NODE FAILURE": Ending.NODE_FAILURE,
    r"\*\*\* (STEP|JOB) \S+ ON \S+ CANCELLED AT": Ending.CANCELLED,
}
_FIX_FOR_HOPELESS_REASON = {
    "PartitionTimeLimit": "Ask for less time, or choose another partition: `sinfo -s` shows their limits.",
    "PartitionConfig|PartitionNodeLimit|BadConstraints|MaxMemPerLimit": (
        "Ask for fewer workers, less time or less for each, or choose another partition: `sinfo -l` shows their limits."
    ),
    r"(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)": "Keep within the limits that `sacctmgr show qos` lists.",
    "(Account|QOS)NotAllowed": "Choose an account and a qos that this partition allows.",
    "Invalid(Account|QOS)": "Choose an account and a qos that `sacctmgr show associations user=$USER` lists.",
    "Reservation(Deleted|Invalid)": "Choose a reservation that `scontrol show reservations` lists.",
    "user.env.retrieval.*held": "Slurm could not read your login environment. Do without --get-user-env.",
    ".*requeued.held|JobHoldMaxRequeue": "Slurm could not start the job on its node. Your administrator can see why.",
    "JobHeldAdmin": "An administrator or a rule of the site has held the job. Ask your administrator why.",
    "DependencyNeverSatisfied": "A job that it waits for has failed.",
}
MEMORY_FIX = "Raise memory=."


@dataclass(frozen=True)
class SlurmJobInfo(JobInfo):
    own_id: str = ""
    """The job's plain number. Each element of an array has one too, and it is the one that srun takes."""
    batch_host: str = ""
    tasks: int = 1
    cpus_per_task: int = 1
    seconds_left: float | None = None
    completing: bool = False
    partition: str = ""


def parse_squeue(text: str) -> list[SlurmJobInfo]:
    rows = (line.split("|", len(_FIELDS) - 1) for line in text.splitlines())
    jobs = [_job(dict(zip(_FIELDS, map(str.strip, row), strict=True))) for row in rows if len(row) == len(_FIELDS)]
    # In a federation a job is listed as REVOKED by each cluster but the one that runs it.
    known = {job.id for job in jobs if job.status.state is not State.UNKNOWN}
    return [job for job in jobs if job.status.state is not State.UNKNOWN or job.id not in known]


def seconds(text: str) -> float | None:
    """The seconds in one of Slurm's times. None for UNLIMITED and its kin. A bare number is minutes, as for sbatch."""
    try:
        return parse_duration("time", f"{text}m" if text.isdigit() else text, zero=True)
    except ValueError:
        return None


def announced_ending(output: str) -> Ending | None:
    """Why Slurm says that it is stopping the whole step."""
    return next((ending for pattern, ending in _ENDING_OF_MESSAGE.items() if re.search(pattern, output)), None)


def ran_out_of_memory(output: str) -> bool:
    return bool(re.search(r"Detected \d+ oom.kill|: Out Of Memory|Exceeded job memory limit", output))


def failed_nodes(output: str) -> list[str]:
    return sorted(set(re.findall(r"^srun: error: Node failure on (\S+)", output, re.MULTILINE)))


def exited_tasks(output: str) -> frozenset[int]:
    """The tasks that have ended, from lines such as `srun: error: n1: tasks 0-2,5: Exited with exit code 3`."""
    tasks: set[int] = set()
    for ranges in re.findall(r"^srun: error: \S+ tasks? ([\d,-]+): ", output, re.MULTILINE):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
            tasks.update(range(int(first), int(last or first) + 1))
    return frozenset(tasks)


def _job(row: dict[str, str]) -> SlurmJobInfo:
    status = _status(row)
    has_ended = status.state is State.ENDED or status.ending is Ending.EXITED
    return SlurmJobInfo(
        id=row["JobID"] if row["ArrayTaskID"] == "N/A" else f"{row['ArrayJobID']}_{row['ArrayTaskID']}",
        status=status,
        name=row["Name"],
        node=row["NodeList"],
        exit_code=_exit_code(row["exit_code"]) if has_ended else None,
        restarts=_number(row["RestartCnt"]),
        own_id=row["JobID"],
        batch_host=row["BatchHost"],
        tasks=_number(row["NumTasks"]),
        cpus_per_task=_number(row["cpus-per-task"]) or 1,
        seconds_left=seconds(row["TimeLeft"]),
        partition=row["Partition"],
        completing=row["State"] == "COMPLETING",
    )


def _status(row: dict[str, str]) -> Status:
    state, reason = row["State"], "" if row["Reason"] == "None" else row["Reason"]
    if state in _WAITING:
        for pattern, fix in _FIX_FOR_HOPELESS_REASON.items():
            # With several partitions, the reason speaks of only one of them.
            if re.fullmatch(pattern, reason) and ("," not in row["Partition"] or "held" in reason.lower()):
                return Status(State.QUEUED, f"{state} with the reason {reason}", Ending.NEVER_STARTS, fix)
        if reason == "JobHeldUser":
            return Status(State.QUEUED, f"{reason}, until you run `scontrol release` on it")
        start = f", estimated start {row['StartTime']}" if row["StartTime"][:1].isdigit() else ""
        return Status(State.QUEUED, f"{reason or state}{start}")
    preempted = Ending.PREEMPTED if row["PreemptTime"][:1].isdigit() else None
    if ending := _ENDING_OF_STATE.get(state):
        fix = MEMORY_FIX if ending is Ending.OUT_OF_MEMORY else ""
        return Status(State.ENDED, state, ending if state == "COMPLETED" else preempted or ending, fix)
    if state not in _STARTED:
        return Status(State.UNKNOWN, f"Slurm gives its state as {state}")
    ending = _ENDING_OF_REASON.get(reason.partition(":")[0]) if state == "COMPLETING" else None
    return Status(State.RUNNING, state, preempted or ending)


def _exit_code(text: str) -> int:
    """The exit code in a wait status, or in `code:signal`. Negative for a signal."""
    code, colon, signal = text.partition(":")
    status = _number(code) << 8 | _number(signal) if colon else _number(code)
    return -(status & 0x7F) or status >> 8 & 0xFF


def _number(text: str) -> int:
    return int(text) if text.isdigit() else 0


# Why a job of workers is ending, from all that is known of it. One look at the queue often does not tell.

_IMPOSED = (Ending.PREEMPTED, Ending.REQUEUED, Ending.NODE_FAILURE, Ending.TIME_LIMIT)


def diagnose(info: JobInfo, before: JobInfo, output: Callable[[], str], node_states: Callable[[str], str]) -> Status:
    status, earlier = info.status, before.status.ending if before.status.ending in _IMPOSED else None
    if not isinstance(info, SlurmJobInfo):
        # An array element that is cancelled while it waits vanishes at once.
        return replace(status, ending=Ending.CANCELLED) if before.status.state is State.QUEUED else status
    if before.status.state is State.QUEUED and status.state is not State.QUEUED:
        earlier = None  # that was about its previous run
    if info.restarts and (status.state is State.QUEUED or info.completing) and status.ending is not Ending.NEVER_STARTS:
        if info.restarts > before.restarts:
            # A requeue wipes its cause from the job's record.
            down = before.node and re.search(r"down|fail|\*", node_states(before.node))
            earlier = earlier or (Ending.NODE_FAILURE if down else Ending.REQUEUED)
        if earlier is Ending.REQUEUED and Ending.PREEMPTED in (status.ending, announced_ending(output())):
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
    """The status, with what a task's exit code says went wrong. While the job runs, only srun's messages tell that."""
    codes = re.findall(r"^srun: error: .* Exited with exit code (\d+)", output, re.MULTILINE)
    meaning, fix = explain_exit(manager, int(codes[0])) if codes and not status.ending else ("", "")
    return replace(status, reason=f"{status.reason}, a task had {meaning}", fix=fix) if fix else status


def with_messages(status: Status, output: str) -> Status:
    """The status, with what srun's messages add to it."""
    if nodes := failed_nodes(output):
        status = replace(status, reason=f"{status.reason}, node failure on {','.join(nodes)}")
    if status.ending is Ending.EXITED and ran_out_of_memory(output):
        status = replace(status, ending=Ending.OUT_OF_MEMORY, fix=MEMORY_FIX)
    if status.ending in (None, Ending.EXITED):
        status = replace(status, ending=announced_ending(output) or status.ending)
    return replace(status, exited=status.exited | exited_tasks(output))

"""HTCondor, described for the shared batch code."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from shlex import quote
from typing import Any, Unpack

from managers.batch import BatchManager, BatchOptions, Identity, Job, JobInfo, Scheduler
from managers.launch import Ending, State, Status
from managers.shell import Completed, write_private
from managers.units import mebibytes

# Whether any slot of an HTCondor pool could ever run a job. HTCondor itself lets such a job idle for ever.
# Failing a job that might have run is worse than waiting, so only what does not change with a pool's load is judged.

JOB_ATTRIBUTES = "JobUniverse,RequestCpus,RequestMemory,RequestGPUs,Requirements,WorkersWaitForSlots"
_OUTSIDE_THE_POOL = (7, 9, 12)
"""The universes whose jobs take no slot of the pool: scheduler, grid and local."""
_UNITS = ("CPUs", "MB of memory", "GPUs")
_REQUESTS = ("RequestCpus", "RequestMemory", "RequestGPUs")
# The totals, since Cpus and the like count only what is free.
_SIZES = ("TotalSlotCpus ?: Cpus ?: 0", "TotalSlotMemory ?: Memory ?: 0", "TotalSlotGPUs ?: TotalGPUs ?: 0")
_IS_GLIDE_IN = "GLIDEIN_Site =!= undefined || GLIDEIN_ToDie =!= undefined || IS_GLIDEIN =?= true"
_LASTING = re.compile(r"(?i)(TARGET\.)?(Arch|Microarch|OpSys\w*|Machine|Has\w+)|true|false|undefined|is|isnt")
_TOKEN = r'"(?:\\.|[^"\\])*"|[\w.]+|=[?!]=|&&|\|\||\s+|.'
_FIX = "Ask for what a slot has: see `condor_status`. To wait for new slots, add options='+WorkersWaitForSlots = true'."


@dataclass(frozen=True)
class Demand:
    sizes: tuple[int, ...]
    """The CPUs, memory and GPUs that the job asks for, in `_UNITS`. 0 for a request that is an expression."""
    conditions: tuple[str, ...]
    """The job's requirements that are about a machine's lasting properties."""

    @classmethod
    def of(cls, job: Mapping[str, Any]) -> "Demand | None":
        """What a job from `condor_q -json` asks of a slot. None for a job that is not to be judged."""
        if job.get("WorkersWaitForSlots") is True or job.get("JobUniverse") in _OUTSIDE_THE_POOL:
            return None
        sizes = tuple(size if isinstance(size := job.get(name), int) else 0 for name in _REQUESTS)
        expression = re.fullmatch(r"/Expr\((.*)\)/", str(job.get("Requirements")), re.DOTALL)
        clauses = _clauses(re.findall(_TOKEN, expression[1])) if expression else ()
        return cls(sizes, tuple(_for_a_slot(clause) for clause in clauses if _is_lasting(clause)))


def outlook(scheduler: Scheduler, demand: Demand) -> Status | None:
    """The status of an idle job that no slot fits. None if one does, or if the pool does not answer."""
    conditions = " && ".join(f"({condition})" for condition in demand.conditions) or "true"
    columns = [*(f"int({size})" for size in _SIZES), f"({conditions}) =?= true", _IS_GLIDE_IN]
    done = scheduler.run(["condor_status", "-constraint", "DynamicSlot =!= true", "-af", *columns], timeout=20)
    slots = re.findall(r"^(\d+) (\d+) (\d+) (true|false) (true|false) *$", done.stdout, re.MULTILINE)
    if done.code != 0 or len(slots) != len(done.stdout.strip().splitlines()):
        return None
    if not slots:
        return Status(State.QUEUED, "idle: the pool has no slots now")
    suitable = [tuple(map(int, slot[:3])) for slot in slots if slot[3] == "true"]
    if any(all(has >= asked for has, asked in zip(slot, demand.sizes, strict=True)) for slot in suitable):
        return None
    lack = _lack(demand.sizes, suitable) if suitable else f"no slot meets the requirements {conditions}"
    if any(slot[4] == "true" for slot in slots) or _flocks(scheduler):
        return Status(State.QUEUED, f"idle until other slots come: {lack}")
    return Status(State.QUEUED, lack, Ending.NEVER_STARTS, _FIX)


def _lack(asked: tuple[int, ...], slots: list[tuple[int, ...]]) -> str:
    most = [max(column) for column in zip(*slots, strict=True)]
    over = [index for index, size in enumerate(asked) if size > most[index]]
    shown = over or [index for index, size in enumerate(asked) if size]
    wanted, largest = (" and ".join(f"{sizes[index]} {_UNITS[index]}" for index in shown) for sizes in (asked, most))
    apart = "" if over else ", but not all in one"
    return f"you asked for {wanted}; the most that any suitable slot has is {largest}{apart}"


def _flocks(scheduler: Scheduler) -> bool:
    """Whether jobs may go on to other pools, whose slots are not listed here."""
    done = scheduler.run(["condor_config_val", "FLOCK_TO"], timeout=20)
    return bool(done.stdout.strip()) if done.code == 0 else "Not defined" not in done.stdout + done.stderr


def _clauses(tokens: list[str]) -> Iterator[list[str]]:
    """The parts of an expression that must all be true."""
    parts: list[list[str]] = [[]]
    depth, outside = 0, []
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if not depth and not token.isspace():
            outside.append(token)
        if not depth and token == "&&":
            parts.append([])
        else:
            parts[-1].append(token)
    if outside == [")"]:
        yield from _clauses(tokens[tokens.index("(") + 1 : len(tokens) - 1 - tokens[::-1].index(")")])
    elif "&&" in outside and "||" not in outside and "?" not in outside:
        for part in parts:
            yield from _clauses(part)
    else:
        yield tokens


def _is_lasting(clause: list[str]) -> bool:
    return all(_LASTING.fullmatch(token) for token in clause if re.match(r"[A-Za-z_]", token))


def _for_a_slot(clause: list[str]) -> str:
    return "".join(re.sub(r"(?i)^TARGET\.", "", token) for token in clause).strip()


# The manager

_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,JobBatchName,RemoteHost,LastRemoteHost,NumJobStarts,"
    f"ExitCode,ExitSignal,HoldReason,HoldReasonCode,RemoveReason,WorkersGated,{JOB_ATTRIBUTES}"
)
_IDLE, _REMOVED, _COMPLETED, _HELD = 1, 3, 4, 5
_SUBMITTED_ON_HOLD, _OUT_OF_RESOURCES = 15, 34
_BY_POLICY = (3, 21, 26)
"""The hold codes of the job's, the node's and the site's own rules."""
_POOL_PAUSE = 30.0
"""The seconds between looks at the pool's slots, of which there may be many thousands."""
_RESERVED = (
    *("executable", "arguments", "output", "error", "queue", "max_materialize", "max_idle"),
    *("batch_name", "+jobbatchname", "my.jobbatchname"),
)

# HTCondor has no dependencies short of DAGMan, and its own cap hides the jobs that it holds back. So such jobs are
# submitted on hold, and this script, a job on the access point as DAGMan is, releases them. It is submitted first.
_GATE = """\
#!/bin/sh
PATH={bin_dir}:$PATH:/usr/bin:/bin pause=1 seen=
ours={ours}
while sleep $pause; do
    pause=$((pause < 20 ? pause + 1 : pause))
    jobs=$(condor_q -constraint "$ours" -af:j "JobStatus == 5 && HoldReasonCode == 15" "JobStatus <= 2") || continue
    held=$(echo "$jobs" | awk '$2 == "true" {{ print $1 }}')
    [ -n "$held" ] || {{ [ -z "$seen$jobs" -a $pause -lt 20 ] && continue; exit 0; }}
    seen=1
    before=$(condor_q -constraint {before} -af ProcId) && [ -z "$before" ] || continue
    room=$(({cap} - $(echo "$jobs" | grep -c 'true$')))
    [ $room -gt 0 ] || continue
    echo "$held" | head -n $room | xargs condor_release
    pause=1
done
"""


@dataclass(frozen=True)
class _Info(JobInfo):
    demand: Demand | None = None
    """What the job asks of a slot, if it is idle and has never run."""


class HTCondorManager(BatchManager):
    """Starts workers on HTCondor, as a cluster with a job for each.

    Takes the options of `BatchManager`, but for `partition`. Each item of `options` is a submit command, such as
    `'requirements = OpSys == "LINUX"'`, and `account` is the accounting group.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    On HTCondor:
        - Workers need no shared folder: HTCondor carries the script there, and streams its output back. A pool that
          forbids streaming needs `options="stream_output = false"`.
        - A request fails if no slot could run it even when free. That covers CPUs, memory, GPUs, and `requirements` on
          Arch, Microarch, OpSys*, Machine and Has*. For other requirements the job stays idle, and `condor_q
          -better-analyze` says why.
        - A job waits if the pool is busy, has no slots now, has glide-ins, or flocks to other pools. Where larger
          slots come in some other way, pass `options="+WorkersWaitForSlots = true"`.
        - A job that is held for its memory use is reported as out of memory. A worker's job is then removed. A
          detached job stays held until you cancel or release it.
        - Detached jobs with `after=` or `max_running=` are submitted on hold. A small job in the scheduler universe
          releases them in turn, within about 20 seconds.
        - A log folder with a line break or `$$(` in its name is refused.
    """

    system, program, marker = "HTCondor", "condor_submit", "#"
    writes_private = True
    usual_folders = ("/usr/bin", "/opt/condor/bin", "$HOME/condor/bin")
    away_pattern = "Can't find address|Failed to connect"
    fixes: Mapping[str, str] = {
        "Parse error|Failed to parse": "Correct options=.",
        away_pattern: "The schedd is not answering. Try again when `condor_q` works.",
        "as user/group 0": "HTCondor takes no jobs from root.",
    }

    def __init__(self, n: int | None = None, **options: Unpack[BatchOptions]) -> None:
        super().__init__(n, **options)
        if self.partition:
            raise ValueError("HTCondor has no partitions. Choose machines with options=['requirements = ...'].")
        for line in self.options:
            if not (found := re.fullmatch(r"([+\w.]+)\s*=.*(?<!\\)", line)):
                raise ValueError(f"options: {line!r} is not a submit command. Write each like 'request_disk = 2G'.")
            if found[1].lower() in _RESERVED:
                raise ValueError(f"options cannot hold {found[1]}: the manager sets that itself")
        _text("account", self.account or "")
        self._outlooks: dict[Demand, tuple[float, Status | None]] = {}

    def resources(self, job: Job) -> list[str]:
        """The submit commands that say what a job asks for. Override this to apply a site's rules."""
        asked = {
            "request_cpus": self.cpus,
            "request_gpus": self.gpus,
            "request_memory": self.memory and f"{mebibytes(self.memory)}MB",  # a site may refuse a bare number
            "accounting_group": self.account and _text("account", self.account),
            "periodic_remove": self.time
            and f"JobStatus == 2 && time() - EnteredCurrentStatus > {math.ceil(self.time)}",
        }
        return [f"{name} = {value}" for name, value in asked.items() if value]

    def directives(self, job: Job) -> list[str]:
        """The submit description. The script shows it as comments."""
        usual = ["notification = never", "should_transfer_files = IF_NEEDED", 'transfer_output_files = ""']
        own = [
            f"executable = {_text('the folder for logs', job.private_path)}",
            "arguments = $(ClusterId) $(ProcId)",
            f"batch_name = {job.name}",
        ]
        if not job.append:
            # HTCondor brings this back from nodes that share no folder with us.
            log = f"{_text('the folder for logs', job.log_stem)}.$(ProcId).log"
            usual += ["stream_output = true"]
            own += [f"output = {log}"]
        if _is_gated(job):
            own += ["hold = true", "+WorkersGated = true"]
        return [*usual, *self.resources(job), *self.options, *own, f"queue {job.array or 1}"]

    def identity(self, job: Job) -> Identity:
        return Identity("$1.$2", "$2", restarts=None)

    def preamble(self, job: Job, time_limit: float | None, cluster: str) -> str:
        # A job starts with next to no environment.
        basics = '[ -n "$HOME" ] || HOME=~; export HOME PATH'
        return f"{basics}\n{super().preamble(job, time_limit, cluster)}\nset --"

    def open_log(self, job: Job) -> str:
        return super().open_log(job) if job.append else "exec 2>&1"

    def submit_command(self, job: Job) -> list[str]:
        return ["condor_submit", "-terse", "-"]

    def send(self, scheduler: Scheduler, job: Job, script: str) -> Completed:
        description = "\n".join([*self.directives(job), ""])
        write_private(scheduler.shell, job.private_path, script)
        if _is_gated(job) and (done := self._send_gate(scheduler, job)).code != 0:
            return done
        return scheduler.run(self.submit_command(job), stdin=description)

    def status_command(self, ids: Sequence[str]) -> list[str]:
        which = sorted({id.partition(".")[0] for id in ids})
        return ["condor_q", "-json", "-attributes", _ATTRIBUTES, *(["-constraint", _among(which)] if ids else [])]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["condor_rm", *ids]

    def cancel_named_command(self, name: str) -> list[str]:
        return ["condor_rm", "-constraint", f'JobBatchName =?= "{name}" || WorkersGateOf =?= "{name}"']

    def requeue_command(self) -> list[str]:
        return ["condor_vacate_job"]

    def cancel_failed(self, done: Completed) -> bool:
        return done.code != 0 and not re.search("not found|Couldn't find|[Aa]lready", done.stdout + done.stderr)

    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        found = re.findall(r"^(\d+)\.0 - \d+\.\d+\s*$", done.stdout, re.MULTILINE)
        return [f"{found[-1]}.{index}" for index in range(job.array or 1)] if found else []

    def parse_status(self, done: Completed) -> list[JobInfo] | None:
        try:
            return list(map(_read, json.loads(done.stdout.strip() or "[]"))) if done.code == 0 else None
        except ValueError:
            return None

    def look_closer(self, scheduler: Scheduler, jobs: Sequence[JobInfo]) -> list[JobInfo]:
        idle = [(info, info.demand) for info in jobs if isinstance(info, _Info) and info.demand]
        judged = [replace(info, status=self._outlook(scheduler, demand) or info.status) for info, demand in idle]
        return [*judged, *self._history(scheduler, jobs)]

    def interpret(self, scheduler: Scheduler, info: JobInfo, before: JobInfo, output: Callable[[], str]) -> Status:
        # A job that is held stays in the queue, but its worker is gone for good.
        return replace(info.status, state=State.ENDED) if info.status.ending is Ending.OUT_OF_MEMORY else info.status

    def _outlook(self, scheduler: Scheduler, demand: Demand) -> Status | None:
        due, status = self._outlooks.get(demand, (0.0, None))
        if time.monotonic() >= due:
            status = outlook(scheduler, demand)
            self._outlooks[demand] = time.monotonic() + _POOL_PAUSE, status
        return status

    def _history(self, scheduler: Scheduler, jobs: Sequence[JobInfo]) -> list[JobInfo]:
        if not (gone := [info.id for info in jobs if not info.listed]):
            return []
        # The history of a busy pool takes minutes to read, and what ended lately comes first.
        recent = ["-scanlimit", str(len(gone) + 5000), "-match", str(len(gone))]
        which = _among(sorted({id.partition(".")[0] for id in gone})) if len(gone) > 100 else _one_of(gone)
        argv = ["condor_history", *recent, "-json", "-attributes", _ATTRIBUTES, "-constraint", which]
        return self.parse_status(scheduler.run(argv, timeout=20)) or []

    def _send_gate(self, scheduler: Scheduler, job: Job) -> Completed:
        path, before = f"{job.log_stem}.{job.name}.gate", _one_of([*job.after, *job.after_any])
        ours = f'JobBatchName =?= "{job.name}" && WorkersGated =?= true'
        cap = job.max_running or job.array or 1
        script = _GATE.format(bin_dir=quote(scheduler.bin_dir), ours=quote(ours), before=quote(before), cap=cap)
        write_private(scheduler.shell, path, script)
        lines = [
            *("universe = scheduler", f"executable = {_text('the folder for logs', path)}", "notification = never"),
            *("getenv = CONDOR_CONFIG, _CONDOR_*", f'+WorkersGateOf = "{job.name}"', "queue", ""),
        ]
        return scheduler.run(self.submit_command(job), stdin="\n".join(lines))


def _is_gated(job: Job) -> bool:
    return bool(job.after or job.after_any or (job.max_running and job.max_running < (job.array or 1)))


def _text(what: str, value: str) -> str:
    """The value, escaped for a submit description, where `$` starts a macro."""
    if re.search(r"[\r\n]|\$\$\(|\\$", value):
        raise ValueError(f"HTCondor cannot take a line break, `$$(` or a final backslash in {what}: {value!r}")
    return value.replace("$", "$(DOLLAR)")


def _among(clusters: Sequence[str]) -> str:
    return f"member(ClusterId, {{{', '.join(clusters)}}})"


def _one_of(ids: Sequence[str]) -> str:
    procs: dict[str, list[str]] = {}
    for id in ids:
        procs.setdefault(id.partition(".")[0], []).append(id.partition(".")[2])
    tests = (f"(ClusterId == {cluster} && member(ProcId, {{{','.join(some)}}}))" for cluster, some in procs.items())
    return " || ".join(tests) or "false"


def _is_held_for_memory(job: Mapping[str, Any]) -> bool:
    code, why = job.get("HoldReasonCode"), str(job.get("HoldReason")).lower()
    if code == _OUT_OF_RESOURCES:
        return "disk" not in why
    # A rule with no reason of its own is quoted whole, and its part about memory may not be the one that fired.
    return code in _BY_POLICY and bool(job.get("NumJobStarts")) and "memory" in why and "evaluated to" not in why


def _read(job: Mapping[str, Any]) -> JobInfo:
    id, state, code = f"{job['ClusterId']}.{job['ProcId']}", job["JobStatus"], None
    if state == _HELD and job.get("WorkersGated") and job.get("HoldReasonCode") == _SUBMITTED_ON_HOLD:
        status = Status(State.QUEUED, "waiting for earlier jobs to end")
    elif state == _HELD and _is_held_for_memory(job):
        why = f"held: {job.get('HoldReason')}"
        status = Status(State.QUEUED, why, Ending.OUT_OF_MEMORY, "Ask for more with memory=.")
    elif state == _HELD:
        why = f"held: {job.get('HoldReason')}"
        status = Status(State.QUEUED, why, Ending.NEVER_STARTS, "Correct that, and submit it again.")
    elif state == _IDLE:
        status = Status(State.QUEUED, f"idle; `condor_q -better-analyze {job['ClusterId']}` says why")
    elif state == _REMOVED:
        why = job.get("RemoveReason", "")
        ending = Ending.TIME_LIMIT if "EnteredCurrentStatus" in why else Ending.CANCELLED
        status = Status(State.RUNNING if "RemoteHost" in job else State.ENDED, f"removed: {why}", ending)
    elif state == _COMPLETED:
        status = Status(State.ENDED, "completed", Ending.EXITED)
        code = -job["ExitSignal"] if "ExitSignal" in job else job.get("ExitCode")
    else:
        status = Status(State.RUNNING, "running")
    node = (job.get("RemoteHost") or job.get("LastRemoteHost", "")).rpartition("@")[2]
    restarts = max(job.get("NumJobStarts", 0) - (state != _IDLE), 0)
    # A job that has run is proof that the pool has had a slot for it, which may be back.
    demand = Demand.of(job) if state == _IDLE and not job.get("NumJobStarts") else None
    return _Info(id, status, job.get("JobBatchName", ""), node, code, restarts, demand=demand)

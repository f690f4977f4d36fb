"""IBM Spectrum LSF, described for the shared batch code."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from managers.batch import Identity, Job, JobInfo, Scheduler
from managers.batch.flags import NO_WAITING, OWN_LOG, OWN_NAME, Flag, FlagManager, given
from managers.launch import Ending, State, Status
from managers.shell import Completed
from managers.units import mebibytes

_FIELDS = "jobid jobindex stat job_name exec_host exit_code exit_reason pend_reason"
_NONE_FOUND = r"is not found|No (matching |unfinished )?job found"
# Some versions give the TERM_ name of a reason, and others only its text.
_ENDINGS = {
    "TERM_RUNLIMIT|run ?time limit": Ending.TIME_LIMIT,
    "TERM_MEMLIMIT|memory usage limit": Ending.OUT_OF_MEMORY,
    "TERM_PREEMPT|preemption": Ending.PREEMPTED,
    "TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)": Ending.CANCELLED,
}
_PENDING = {
    "invalid or never satisfied": (Ending.NEVER_STARTS, "A job that it waits for has failed."),
    # Not final: a host that would do may only be closed for now.
    "no suitable hosts": (None, "If that lasts, ask for no more than a host has: see `lshosts` and `bhosts`."),
}
_NOT_QUIET = ("env", "-u", "BSUB_QUIET", "-u", "BSUB_QUIET2")
MOST_CONDITIONS = 100
"""The most conditions in one dependency. Beyond that, a job waits for whole arrays."""


class LSFManager(FlagManager):
    """Starts workers on LSF 10.1.0.2 or later, as an array with an element for each.

    Takes the options of `BatchManager`. As in LSF, a `time` of `"1:30"` is hours and minutes.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    On LSF:
        - Older versions lack JSON output, and memory with a unit.
        - A job with "no suitable hosts" waits, since a host may only be closed for now. `add_workers(timeout=)` ends
          the wait. A failed dependency or the state PSUSP fails the launch.
        - `bkill` and `brequeue` send SIGINT, which ends the worker at once.
        - `bsub` runs without BSUB_QUIET and BSUB_QUIET2, which would hide the job's id.
        - `env` and `setup` are kept in a private file, so `script()` does not show them.
    """

    system, program, marker = "LSF", "bsub", "#BSUB"
    public_scripts = True  # `bjobs -l` shows them to every user, unless the site sets SECURE_JOB_INFO_LEVEL
    submit = ("bsub",)
    usual_folders = ("$LSF_BINDIR", "/opt/ibm/lsf*/*/*/bin", "/usr/share/lsf/*/*/bin")
    pair_unit = 60
    listing_delay = 10.0  # bjobs may be answered by a copy of the daemon that is some seconds old
    reserved: Mapping[str, str] = {
        "-J": OWN_NAME,
        **dict.fromkeys(("-o", "-oo", "-e", "-eo"), OWN_LOG),
        **dict.fromkeys(("-K", "-I", "-Ip", "-Is"), NO_WAITING),
    }
    knows_gpu_types = True
    away_pattern = "LSF is down|batch system daemon not responding"
    fixes: Mapping[str, str] = {
        "No such queue": "Pass partition= one of those that `bqueues` lists.",
        "Cannot exceed queue's hard limit|Too many (processors|tasks)": "Compare the request with `bqueues -l`.",
        "Bad resource requirement": "Correct the -R in options=.",
        "Job array index too large": "The array is over MAX_JOB_ARRAY_SIZE (`bparams -a`). Ask for fewer at a time.",
        away_pattern: "LSF is not answering. Try again when `lsid` works.",
    }

    def resources(self, job: Job) -> list[Flag]:
        # With its unit, since that of a bare number is the site's choice.
        memory = self.memory and f"{mebibytes(self.memory)}MB"
        asked = {
            "-q": self.partition,
            "-P": self.account,
            "-n": self.cpus,
            "-R span": (self.cpus or 1) > 1 and "[hosts=1]",
            "-R rusage": memory and f"[mem={memory}/host]",
            "-M": memory,
            "-gpu num=": self.gpus and f"{self.gpus}{f':gmodel={self.gpu_type}' if self.gpu_type else ''}",
            "-W": self.time and math.ceil(self.time / 60),
        }
        return given(asked)

    def job_flags(self, job: Job) -> list[Flag]:
        cap = f"%{job.max_running}" if job.max_running else ""
        waits = [f"{kind}({id})" for kind, ids in {"done": job.after, "ended": job.after_any}.items() for id in ids]
        if len(waits) > MOST_CONDITIONS:
            waits = list(dict.fromkeys(re.sub(r"\[\d+\]", "", wait) for wait in waits))
        name = f"{job.name}[1-{job.array}]{cap}" if job.array else job.name
        rerun = [] if job.requeue is None else [["-r" if job.requeue else "-rn"]]
        return [*given({"-J": name, "-o": "/dev/null", "-w": " && ".join(waits)}), *rerun]

    def identity(self, job: Job) -> Identity:
        if job.array:
            return Identity("${LSB_JOBID}[$LSB_JOBINDEX]", "$((LSB_JOBINDEX - 1))", restarts=None)
        return Identity("$LSB_JOBID", restarts=None)

    def send(self, scheduler: Scheduler, job: Job, script: str) -> Completed:
        # These variables hide the job's id. They are dropped at the last moment, since `prefix` may set them too.
        argv = self.submit_command(job)
        return replace(scheduler.run([*_NOT_QUIET, *argv], stdin=script), argv=tuple(argv))

    def status_command(self, ids: Sequence[str]) -> list[str]:
        return ["bjobs", "-a", "-json", "-o", _FIELDS, *sorted({id.partition("[")[0] for id in ids})]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["bkill", *ids]

    def cancel_named_command(self, name: str) -> list[str]:
        return ["bkill", "-J", name, "0"]  # 0 stands for all that match, not only the latest

    def requeue_command(self) -> list[str]:
        return ["brequeue"]

    def cancel_failed(self, done: Completed) -> bool:
        return done.code != 0 and not re.search(f"{_NONE_FOUND}|already finished|is being", done.stdout + done.stderr)

    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        # With BSUB_STDERR set, the line goes to standard error.
        found = re.findall(r"^Job <(\d+)> is submitted", f"{done.stderr}\n{done.stdout}", re.MULTILINE)
        return [f"{found[-1]}[{index + 1}]" for index in range(job.array)] if found and job.array else found[-1:]

    def parse_status(self, done: Completed) -> list[JobInfo] | None:
        try:
            answer = json.loads(done.stdout[max(done.stdout.find("{"), 0) :], strict=False)
        except ValueError:
            return [] if "{" not in done.stdout and re.search(_NONE_FOUND, done.stderr) else None
        return [_read(record) for record in answer.get("RECORDS", ()) if "STAT" in record]


def _read(job: Mapping[str, str]) -> JobInfo:
    state, code = job["STAT"], None
    why = (job.get("EXIT_REASON" if state == "EXIT" else "PEND_REASON") or "").strip(" ;-")
    reason = f"{state}: {why}" if why else state
    if state in ("DONE", "EXIT"):
        ending = next((ending for text, ending in _ENDINGS.items() if re.search(text, why)), Ending.EXITED)
        status = Status(State.ENDED, reason, ending)
        code = 0 if state == "DONE" else int(job["EXIT_CODE"]) if job.get("EXIT_CODE", "").isdigit() else None
    elif state == "PSUSP":
        status = Status(State.QUEUED, f"held, {reason}", Ending.NEVER_STARTS, "Find out who holds it, or drop -H.")
    elif state in ("PEND", "WAIT", "PROV"):
        outlook = next((outlook for text, outlook in _PENDING.items() if text in why), (None, ""))
        status = Status(State.QUEUED, reason, *outlook)
    elif state == "ZOMBI":
        status = Status(State.ENDED, "ZOMBI: its host cannot be reached", Ending.NODE_FAILURE)
    else:
        status = Status(State.UNKNOWN if state == "UNKWN" else State.RUNNING, reason)
    id = job["JOBID"] + ("" if job.get("JOBINDEX", "") in ("", "0") else f"[{job['JOBINDEX']}]")
    node = job.get("EXEC_HOST", "").partition(":")[0].rpartition("*")[2]
    return JobInfo(id, status, job.get("JOB_NAME", "").partition("[")[0], node, code)

"""Grid Engine, described for the shared batch code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack, cast
from xml.etree import ElementTree

from managers.batch import BatchOptions, Identity, Job, JobInfo, Scheduler
from managers.batch.flags import NO_WAITING, OWN_ARRAY, OWN_LOG, OWN_NAME, Flag, FlagManager, given
from managers.batch.manager import one_line
from managers.launch import Ending, State, Status
from managers.shell import Completed
from managers.units import clock, mebibytes


class GridEngineOptions(BatchOptions, total=False):
    pe: str | None
    memory_resource: str | None


class GridEngineManager(FlagManager):
    """Starts workers on Grid Engine, as an array with a task for each. Takes the options of `BatchManager`, and:

    Args:
        pe: the parallel environment that gives a worker several `cpus` on one node. Default: the one that
            `options` or the template names, or else `"smp"`.
        memory_resource: the resource, counted per slot, through which `memory` is asked for. Default: `"h_vmem"`.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    On Grid Engine:
        - The parallel environment must keep a job's slots on one node.
        - `h_vmem` limits address space, of which Python with NumPy wants a gigabyte or more.
        - A request that no queue can meet is refused. If that check is wrong at your site, pass `options="-w n"`. A
          job in the state Eqw fails the launch.
        - Grid Engine forgets a job as it ends, so errors show its output but no exit code.
        - SIGUSR2 comes the queue's `notify` time before SIGKILL. A job that is suspended is warned too, and its worker
          takes no more work afterwards.
        - `env` and `setup` are kept in a private file, so `script()` does not show them.
    """

    option_types = GridEngineOptions
    system, program, marker = "Grid Engine", "qsub", "#$"
    public_scripts = True  # they lie in each node's spool folder
    submit = ("qsub", "-terse")
    usual_folders = ("$SGE_ROOT/bin/*", "/opt/sge/bin/*", "/opt/gridengine/bin/*")
    reserved: Mapping[str, str] = {
        "-N": OWN_NAME,
        "-t": OWN_ARRAY,
        "-o": OWN_LOG,
        "-e": OWN_LOG,
        "-sync": NO_WAITING,
        **dict.fromkeys(("-S", "-b"), "the job is a bash script"),
    }
    away_pattern = "unable to (contact|send message to) qmaster"
    fixes: Mapping[str, str] = {
        "unknown queue": "Pass partition= one of those that `qconf -sql` lists.",
        "unknown resource": "`qconf -sc` lists the resources. Correct options= or memory_resource=.",
        "parallel environment": "Pass pe= one of those that `qconf -spl` lists.",
        "project": "Pass account= one of those that `qconf -sprjl` lists.",
        "no suitable queues": "No queue offers all that. Ask for less, or pass options='-w n' to queue it anyway.",
        away_pattern: "The qmaster is not answering. Try again when `qstat` works.",
    }

    def __init__(self, n: int | None = None, **options: Unpack[GridEngineOptions]) -> None:
        super().__init__(n, **cast(BatchOptions, options))
        self.pe = one_line("pe", options.get("pe")) or "smp"
        self._pe_is_chosen = bool(options.get("pe"))
        self.memory_resource = one_line("memory_resource", options.get("memory_resource")) or "h_vmem"

    def resources(self, job: Job) -> list[Flag]:
        slots = self.cpus or 1
        asked = {
            "-q": self.partition,
            "-P": self.account,
            "-l h_rt=": self.time and clock(self.time),
            f"-l {self.memory_resource}=": self.memory and f"{mebibytes(-(-self.memory // slots))}M",
            "-l gpu=": self.gpus,
            "-w": "e",  # refuse what no queue could ever run, which would otherwise wait for ever
        }
        return [*given(asked), *([["-pe", self._environment(job), str(slots)]] if slots > 1 else [])]

    def job_flags(self, job: Job) -> list[Flag]:
        own = {
            "-N": job.name,
            "-S": "/bin/bash",
            "-o": "/dev/null",
            "-j": "y",
            "-t": job.array and f"1-{job.array}",
            "-tc": job.array and job.max_running,
            "-r": {True: "y", False: "n", None: None}[job.requeue],
            "-hold_jid": ",".join(_numbers([*job.after, *job.after_any])),
        }
        return [*given(own), ["-notify"]]  # without it, SIGKILL comes unannounced

    def identity(self, job: Job) -> Identity:
        if job.array:
            return Identity("$JOB_ID.$SGE_TASK_ID", "$((SGE_TASK_ID - 1))", restarts=None)
        return Identity("$JOB_ID", restarts=None)

    def status_command(self, ids: Sequence[str]) -> list[str]:
        return ["sh", "-c", 'exec qstat -xml -r -g d -s prs -u "$(id -un)"']

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["qdel", *ids]

    def cancel_named_command(self, name: str) -> list[str]:
        return ["qdel", name]

    def requeue_command(self) -> list[str]:
        return ["qmod", "-rj"]

    def cancel_failed(self, done: Completed) -> bool:
        return done.code != 0 and not re.search("not exist|already in deletion|delet(ed|ion)", done.stdout)

    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        found = re.findall(r"^(?:Your job(?:-array)? )?(\d+)(?:\.\d+-\d+:\d+)?(?: \(.*)?$", done.stdout, re.MULTILINE)
        return [f"{found[-1]}.{task + 1}" for task in range(job.array)] if found and job.array else found[-1:]

    def parse_status(self, done: Completed) -> list[JobInfo] | None:
        try:
            root = ElementTree.fromstring(done.stdout[max(done.stdout.find("<?xml"), 0) :])
        except ElementTree.ParseError:
            return None
        return list(map(_read, root.iter("job_list"))) if done.code == 0 and root.tag == "job_info" else None

    def look_closer(self, scheduler: Scheduler, jobs: Sequence[JobInfo]) -> list[JobInfo]:
        waiting = [info for info in jobs if info.status.state is State.QUEUED]
        if not waiting:
            return []
        printed = scheduler.run(["qstat", "-j", ",".join(_numbers([info.id for info in waiting]))]).stdout
        details = dict(re.findall(r"^job_number:\s+(\d+)(.*?)(?=^=====|\Z)", printed, re.MULTILINE | re.DOTALL))
        causes = {number: _cause(text) for number, text in details.items()}
        return [
            replace(info, status=replace(info.status, reason=f"{info.status.reason}: {cause}"))
            for info in waiting
            if (cause := causes.get(info.id.partition(".")[0]))
        ]

    def _environment(self, job: Job) -> str:
        named = [flag[1] for flag in (*self.template_flags(job), *self.user_flags) if flag[0] == "-pe" and flag[1:]]
        return named[-1] if named and not self._pe_is_chosen else self.pe


def _numbers(ids: Sequence[str]) -> list[str]:
    return sorted({id.partition(".")[0] for id in ids})


def _cause(details: str) -> str:
    found = re.search(r"^error reason.*?\] ?:? *(.+)|^scheduling info:\s+(?!\(Collecting)(.+)", details, re.MULTILINE)
    return (found[1] or found[2]).strip() if found else ""


def _read(job: ElementTree.Element) -> JobInfo:
    id = ".".join(filter(None, (job.findtext("JB_job_number"), job.findtext("tasks"))))
    code = job.findtext("state", "")
    if "E" in code:
        status = Status(State.QUEUED, f"in error ({code})", Ending.NEVER_STARTS, "Correct that, and submit it again.")
    elif "d" in code:
        status = Status(State.RUNNING, f"being deleted ({code})", Ending.CANCELLED)
    elif "q" not in code:
        status = Status(State.RUNNING, f"{'suspended' if re.search('[sST]', code) else 'running'} ({code})")
    elif "h" in code and job.find("predecessor_jobs_req") is None:
        status = Status(State.QUEUED, f"held ({code})", Ending.NEVER_STARTS, "Find out who holds it, or drop -h.")
    else:
        status = Status(State.QUEUED, f"{'requeued' if 'R' in code else 'waiting'} ({code})")
    name = job.findtext("full_job_name") or job.findtext("JB_name", "")
    return JobInfo(id, status, name, job.findtext("queue_name", "").partition("@")[2], restarts=int("R" in code))

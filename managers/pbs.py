"""PBS Professional, OpenPBS and Torque, described for the shared batch code."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, Unpack, cast, get_args

from managers.batch import BatchOptions, Identity, Job, JobInfo, Scheduler
from managers.batch.flags import NO_WAITING, OWN_ARRAY, OWN_LOG, OWN_NAME, Flag, FlagManager, given
from managers.launch import Ending, ManagerError, State, Status
from managers.shell import Completed
from managers.units import clock, mebibytes

Flavor = Literal["pro", "torque"]

_GONE = "Unknown Job Id|Job has finished|nonexistent job id|invalid for (state|finished array subjob)"
_IMPOSED: Mapping[Flavor, Mapping[int, Ending]] = {
    "pro": {-26: Ending.OUT_OF_MEMORY, -27: Ending.OUT_OF_MEMORY, -29: Ending.TIME_LIMIT},
    "torque": {-10: Ending.OUT_OF_MEMORY, -11: Ending.TIME_LIMIT},
}
_SIGNALLED, _DELETED = 256, 271
_RUNS_AGAIN = frozenset({"-3", "-11", "-14", "-15", "-16", "-18", "-20"})
"""The exit statuses that PBS Professional shows while it puts a job back in the queue."""
_OF_A_HOST = frozenset({"ncpus", "ngpus", "mem", "vmem", "mpiprocs", "ompthreads", "arch", "host", "vnode"})
"""The usual resources that PBS Professional refuses beside a `select`. A site may define more."""
_CLASH = r'cannot be used with "select" or "place", resource is: *([\w-]+)'
_MY_JOBS = 'set -f; ids=$(qselect -u "$(id -un)" "$@") || exit; [ -n "$ids" ] || exit 0; '
# OpenPBS's qdel can crash, or delete nothing and succeed, when an array is followed by another job. So each array gets
# a qdel of its own. Jobs that are already gone must not hide another failure, so they are left out of the answer.
_DELETE = f"""set -f; code=0
for ids; do said=$(qdel $ids 2>&1) || echo "$said" | grep -qE '{_GONE}' || {{ code=1; echo "$said" >&2; }}; done
exit $code"""
# Torque adds the index to the name of an array's element, so qselect would miss those.
_TORQUE_NAMED = """\
ids=$(qstat -f -1 -t $ids | awk -v name="$0" '/^Job Id:/ { id = $3; split(id, part, /[][]/) }
    $1 == "Job_Name" && $3 == (part[2] == "" ? name : name "-" part[2]) { print id }')
[ -z "$ids" ] || exec qdel $ids"""


class PBSOptions(BatchOptions, total=False):
    flavor: Flavor | None


class PBSManager(FlagManager):
    """Starts workers on PBS Professional, OpenPBS or Torque, as an array. Takes the options of `BatchManager`, and:

    Args:
        flavor: `"pro"`, which includes OpenPBS, or `"torque"`. By default `qstat` is asked before the first
            submission; until then `script()` shows the script for `"pro"`.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.
    """

    option_types = PBSOptions
    system, program, marker = "PBS", "qsub", "#PBS"
    submit = ("qsub",)
    usual_folders = ("/opt/pbs/bin", "/opt/pbs/default/bin", "/opt/torque/bin", "/usr/local/torque/bin")
    reserved: Mapping[str, str] = {
        "-N": OWN_NAME,
        "-J": OWN_ARRAY,
        "-t": OWN_ARRAY,
        "-o": OWN_LOG,
        "-e": OWN_LOG,
        "-I": NO_WAITING,
        "-S": "the job is a bash script",
        "-z": "the job's id is needed",
    }
    away_pattern = "[Cc]annot connect to (specified )?server"
    fixes: Mapping[str, str] = {
        "Unknown queue": "Pass partition= one of those that `qstat -Q` lists.",
        "resource limits": "Compare cpus, memory and time with the queue's limits in `qstat -Qf`.",
        "Unknown resource.*ngpus": "This site has no `ngpus`. Drop gpus=, and ask in options= as its guide says.",
        "Unknown resource": "Correct options=. `pbsnodes -a` shows the resources that nodes have.",
        "be used with .?select": "Put all that a host must have in one `-l select=`, or drop `select` and `place`.",
        away_pattern: "The PBS server is not answering. Try again when `qstat -B` works.",
    }

    def __init__(self, n: int | None = None, **options: Unpack[PBSOptions]) -> None:
        super().__init__(n, **cast(BatchOptions, options))
        self.flavor = options.get("flavor")
        self._of_a_host = _OF_A_HOST
        if self.flavor not in (None, *get_args(Flavor)):
            raise ValueError(f"flavor must be 'pro' (also for OpenPBS) or 'torque', not {self.flavor!r}")
        if "@" in (self.partition or ""):
            raise ValueError("partition cannot name a server. Pass prefix='export PBS_DEFAULT=SERVER' for that.")

    def recognize(self, scheduler: Scheduler) -> None:
        if self.flavor is None:
            done = scheduler.run(["qstat", "--version"])
            if not (found := re.search(r"^(pbs_version\b|[Vv]ersion:)", f"{done.stdout}\n{done.stderr}", re.MULTILINE)):
                raise ManagerError(
                    f"The qstat in {scheduler.bin_dir} is neither PBS nor Torque: {done.describe()[:400]}\n"
                    "If it is Grid Engine's, use GridEngineManager. Otherwise pass flavor='pro' or flavor='torque'."
                )
            self.flavor = "pro" if found[1] == "pbs_version" else "torque"

    def resources(self, job: Job) -> list[Flag]:
        time = self.time and clock(self.time)
        return given({"-q": self.partition, "-A": self.account, **self._size(job), "-l walltime=": time, "-m": "n"})

    def job_flags(self, job: Job) -> list[Flag]:
        array, cap = self._is_array(job), f"%{job.max_running}" if job.max_running else ""
        waits = [self._wait(kind, id) for kind, ids in {"ok": job.after, "any": job.after_any}.items() for id in ids]
        own = {
            "-N": job.name,
            "-S": "/bin/bash",
            "-o": "/dev/null",
            "-j": "oe",
            "-t" if self.flavor == "torque" else "-J": array and f"0-{(job.array or 1) - 1}{cap}",
            # PBS Professional refuses an array that may not be run again.
            "-r": "y" if job.requeue else job.requeue is False and not (array and self.flavor != "torque") and "n",
            "-W depend=": ",".join(dict.fromkeys(waits)),
        }
        return given(own)

    def identity(self, job: Job) -> Identity:
        index = "$PBS_ARRAYID" if self.flavor == "torque" else "$PBS_ARRAY_INDEX"
        # The server's name is left out of ids: sites spell it differently in qsub, in qstat and in the job.
        return Identity("${PBS_JOBID%%.*}", index if self._is_array(job) else "0", restarts=None)

    def send(self, scheduler: Scheduler, job: Job, script: str) -> Completed:
        done, size = super().send(scheduler, job, script), self._size(job)
        if done.code and (clash := re.search(_CLASH, done.stderr)):
            # Only the refusal tells that one of the site's own resources is a host's.
            self._of_a_host |= {clash[1]}
            if self._size(job) != size:
                return super().send(scheduler, job, self.compose(job, self.time_limit(scheduler), scheduler.cluster))
        return done

    def status_command(self, ids: Sequence[str]) -> list[str]:
        if not ids:
            return ["sh", "-c", _MY_JOBS + "exec qstat -f -t $ids"]
        return ["qstat", "-f", "-t", *sorted(set(map(_whole, ids)))]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        groups: dict[str, list[str]] = {}
        for id in ids:
            groups.setdefault(_whole(id) if "[" in id else "", []).append(id)
        return ["sh", "-c", _DELETE, "qdel", *map(" ".join, groups.values())]

    def cancel_named_command(self, name: str) -> list[str]:
        if self.flavor == "torque":
            return ["sh", "-c", _MY_JOBS + _TORQUE_NAMED, name]
        return ["sh", "-c", f"{_MY_JOBS}set -- $ids; {_DELETE}", "sh", "-N", name]

    def cancel_failed(self, done: Completed) -> bool:
        return done.code != 0 and not re.search(_GONE, done.stderr)

    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        found = re.findall(r"^(\d+)(?:\[\])?(?:\.\S+)?\s*$", done.stdout, re.MULTILINE)
        if found and self._is_array(job):
            return [f"{found[-1]}[{index}]" for index in range(job.array or 1)]
        return found[-1:]

    def parse_status(self, done: Completed) -> list[JobInfo] | None:
        if done.code != 0 and not re.search(_GONE, done.stderr):
            return None
        blocks = re.split(r"^Job Id: *(\S+)", done.stdout.replace("\n\t", ""), flags=re.MULTILINE)[1:]
        jobs = {
            id.partition(".")[0]: dict(re.findall(r"^ +(\S+) = (.*)", text, re.MULTILINE))
            for id, text in zip(blocks[::2], blocks[1::2], strict=True)
        }
        known = {id: job for id, job in jobs.items() if not id.endswith("[]") and not _is_forgotten(job)}
        return [self._read(id, job, jobs.get(_whole(id), {})) for id, job in known.items()]

    def look_closer(self, scheduler: Scheduler, jobs: Sequence[JobInfo]) -> list[JobInfo]:
        # A separate query, since a server that keeps no history refuses any query with -x.
        gone = sorted({_whole(info.id) for info in jobs if not info.listed})
        history = gone and self.flavor == "pro" and self.parse_status(scheduler.run(["qstat", "-x", "-f", "-t", *gone]))
        return history or []

    def _size(self, job: Job) -> dict[str, object]:
        """CPUs, GPUs and memory, in the form that the template and `options` use. PBS refuses a mix of forms."""
        theirs = _resource_list([*self.template_flags(job), *self.user_flags])
        torque, memory = self.flavor == "torque", self.memory and f"{mebibytes(self.memory)}mb"
        inside: Mapping[str, object]
        if torque or "nodes" in theirs:
            form, cpus, inside = "nodes", "ppn", {"ppn": self.cpus, "gpus" if torque else "ngpus": self.gpus}
        elif "select" in theirs or self._of_a_host.isdisjoint(theirs):
            form, cpus, inside = "select", "ncpus", {"ncpus": self.cpus, "ngpus": self.gpus, "mem": memory}
        else:
            return {"-l ncpus=": self.cpus, "-l ngpus=": self.gpus, "-l mem=": memory}
        # Ours replaces theirs, so it is left out where it would add nothing. `place` needs a `select`.
        settled = form in theirs or "select" in theirs or (self.template and "place" not in theirs)
        wanted = any(inside.values()) or not settled
        chunk = _chunk(theirs.get(form, "1"), cpus, inside)
        return {f"-l {form}=": wanted and chunk, "-l mem=": form == "nodes" and memory}

    def _is_array(self, job: Job) -> bool:
        return (job.array or 1) > 1  # PBS Professional refuses an array of one

    def _wait(self, kind: str, id: str) -> str:
        return f"after{kind}{'array' if self.flavor == 'torque' and '[' in id else ''}:{_whole(id)}"

    def _read(self, id: str, job: Mapping[str, str], array: Mapping[str, str]) -> JobInfo:
        state, name = job.get("job_state", ""), job.get("Job_Name", "")
        if self.flavor == "torque" and (index := re.search(r"\[(\d+)", id)):
            name = name.removesuffix(f"-{index[1]}")
        exited = job.get("Exit_status") or job.get("exit_status")
        code = None
        if _is_made_up(job):
            status = Status(State.ENDED, "deleted", Ending.CANCELLED)
        elif state == "E" and self.flavor != "torque" and exited in _RUNS_AGAIN:
            status = Status(State.RUNNING, "being requeued", Ending.REQUEUED)
        elif state in ("F", "X", "C") or (state == "E" and exited):
            status, code = self._ending(None if exited is None else int(exited), job)
        elif state in ("R", "E", "S", "U"):
            status = Status(State.RUNNING, f"state {state}", Ending.CANCELLED if _deleted(job) else None)
        else:
            status = _waiting({**job, **array} if array.get("job_state") == "H" else {**array, **job})
        runs = int(job.get("run_count") or job.get("start_count") or 0) + (status.state is State.QUEUED)
        return JobInfo(id, status, name, job.get("exec_host", "").partition("/")[0], code, max(runs - 1, 0))

    def _ending(self, code: int | None, job: Mapping[str, str]) -> tuple[Status, int | None]:
        if code is not None and code < 0:
            ending = _IMPOSED[self.flavor or "pro"].get(code, Ending.EXITED)
            return Status(
                State.ENDED, f"ended by PBS with status {code}. {job.get('comment', '')}".strip(), ending
            ), None
        if code == _DELETED or _deleted(job) or (code is None and job.get("job_state") != "X"):
            return Status(State.ENDED, "deleted", Ending.CANCELLED), None
        return Status(State.ENDED, "finished", Ending.EXITED), _SIGNALLED - code if code and code > _SIGNALLED else code


def _resource_list(flags: Sequence[Flag]) -> dict[str, str]:
    lists = (" ".join(flag)[2:] for flag in flags if flag[0].startswith("-l"))
    return dict(pair for text in lists for pair in re.findall(r"""([\w-]+) *= *((?:"[^"]*"|'[^']*'|[^,\s])*)""", text))


def _chunk(theirs: str, cpus: str, ours: Mapping[str, object]) -> str:
    """A resource request for one node: ours, and all else that their first chunk asks for, such as `model=fast`."""
    first, *rest = theirs.partition("+")[0].split(":")
    if first.isdigit() or "=" in first:  # otherwise it names a host
        first, rest = "1", rest if first.isdigit() else [first, *rest]
    parts = {cpus: f"{cpus}=1"} | {part.partition("=")[0]: part for part in rest}
    return ":".join([first, *(parts | {name: f"{name}={value}" for name, value in ours.items() if value}).values()])


def _is_made_up(job: Mapping[str, str]) -> bool:
    """Whether PBS Professional has no record of this subjob, and so lists the array's attributes and exit status."""
    ended = job.get("job_state") in ("X", "F")
    return ended and job.get("comment") in ("Subjob finished", "Subjob failed", "Subjob terminated")


def _is_forgotten(job: Mapping[str, str]) -> bool:
    # State F needs job history, and there only a subjob that was deleted before it ran has no record.
    deleted = job.get("job_state") == "F" or job.get("comment") == "Subjob terminated" or _deleted(job)
    return _is_made_up(job) and not deleted


def _whole(id: str) -> str:
    return re.sub(r"\[\d+\]", "[]", id)


def _deleted(job: Mapping[str, str]) -> bool:
    # The substate tells only once the job is over, which a server without history never shows.
    return job.get("substate") == "91" or " and terminated by " in job.get("comment", "")


def _waiting(job: Mapping[str, str]) -> Status:
    state, comment = job.get("job_state"), job.get("comment", "")
    reason = f"state {state}" + (f": {comment}" if comment else "")
    if comment.startswith("Can Never Run"):
        return Status(State.QUEUED, reason, Ending.NEVER_STARTS, "Ask for no more than a node has: see `pbsnodes -a`.")
    if state == "H" and "after" in job.get("depend", ""):
        return Status(State.QUEUED, f"waiting for {job['depend']}")
    if state == "H" and re.search("[uosp]", job.get("Hold_Types", "")):
        return Status(State.QUEUED, f"held, {reason}", Ending.NEVER_STARTS, "Find out who holds it, or drop -h.")
    return Status(State.QUEUED, reason)

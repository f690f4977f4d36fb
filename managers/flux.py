"""Flux, described for the shared batch code. It has no arrays, so each element is a job of its own."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Unpack

from managers.batch import BatchOptions, Identity, Job, JobInfo, Scheduler
from managers.batch.flags import OWN_LOG, OWN_NAME, Flag, FlagManager, given
from managers.launch import Ending, ManagerError, State, Status
from managers.shell import Completed
from managers.units import LONGEST_DEFAULT_WARNING

_BASE_58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_ENDINGS = {"cancel": Ending.CANCELLED, "timeout": Ending.TIME_LIMIT, "node-failure": Ending.NODE_FAILURE}
_PASSED_ON = re.compile(
    "-[qBNcgtoSx]|--(queue|bank|nodes|(cores|gpus)-per-task|time-limit|setopt|setattr|exclusive|env|env-file|env-remove"
    "|urgency|dependency|requires|cwd|flags|begin-time|signal)"
)
"""The flags that are passed on to Flux.

Others would break the job, or be lost: Flux 0.88's bulksubmit drops --add-file and --rlimit without a word.
"""
MOST_DEPENDENCIES = 2000
"""The most dependencies that an array's jobs may have in all, since each costs Flux time.

Beyond that, they wait for one job that has them all.
"""
_NO_LIMIT = 2**32 - 1
# bulksubmit reads the script anew for each job. It prints ids in any order, so each goes to a log, which it keeps open.
_SEND = """\
indices=$(seq 0 $(($1 - 1))) usual=$(ulimit -Sn); shift; ulimit -Sn "$(ulimit -Hn)"
folder=$(mktemp -d) && trap 'rm -rf "$folder"' EXIT && cat >"$folder/files" || exit
"$@" -o rlimit.nofile="$usual" -S "^files=$folder/files" --log="$folder/id.{0}" {{tmpdir}}/script ::: $indices ||
    { cat "$folder"/id.* 2>/dev/null | sort -u >&2; exit 1; }
cd "$folder" && cat $(printf 'id.%s ' $indices)"""


class FluxManager(FlagManager):
    """Starts workers on Flux, with a job for each. Inside an allocation, they are jobs of that allocation's instance.

    Takes the options of `BatchManager`, but not `memory` or `max_memory`. `account` is Flux's bank.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.
    """

    system, program, marker = "Flux", "flux", "# flux:"
    directive_pattern = r"#[ \t]*(?:flux|FLUX):"
    submit = ("flux", "bulksubmit")
    listing_delay = 5.0  # the list of jobs is kept by another module than the one that accepts them
    reserves_memory = False
    reserved: Mapping[str, str] = {
        "--job-name": OWN_NAME,
        **dict.fromkeys(("--output", "--error"), OWN_LOG),
        **dict.fromkeys(("-n", "--ntasks", "--nslots"), "each worker is one task, whose size is set by cpus="),
    }
    away_pattern = "Unable to connect to Flux"
    fixes: Mapping[str, str] = {
        "not a valid queue|Invalid queue": "Pass partition= one that `flux queue list` shows. An allocation has none.",
        "exceeds remaining instance lifetime": "Drop time=. The workers then last as long as the allocation.",
        away_pattern: "Flux is not answering. Try again when `flux uptime` works.",
    }

    def __init__(self, n: int | None = None, **options: Unpack[BatchOptions]) -> None:
        if options.get("memory") is not None or options.get("max_memory") is not None:
            raise ValueError("Flux neither reserves nor limits memory. Drop memory=, and ask for enough cpus= instead.")
        super().__init__(n, **options)
        self._check([*self.user_flags, *given({"-q": self.partition, "-B": self.account})])

    def _check(self, flags: Sequence[Flag]) -> None:
        for flag in flags:
            if not _PASSED_ON.fullmatch(name := self.flag_name(flag[0])):
                raise ValueError(f"FluxManager cannot pass on {name}. Try its form with --setattr or --setopt.")
            if re.search("[{}]", re.sub("{{[^{}]*}}", "", text := " ".join(flag))):
                raise ValueError(f"Flux would replace the braces in {text!r}. Set a nested value as `a.b=1`.")

    def flag_name(self, word: str) -> str:
        return word.partition("=")[0] if word.startswith("--") else word[:2]

    def recognize(self, scheduler: Scheduler) -> None:
        scheduler.cluster  # noqa: B018 - fails at once where there is no instance

    def cluster_name(self, scheduler: Scheduler) -> str:
        # Each instance numbers its own jobs. All but the system's have a folder with a random name.
        if (done := scheduler.run(["flux", "getattr", "local-uri"])).code != 0:
            fix = "Run this where `flux uptime` works: on a Flux cluster, or under `flux alloc` or `flux start`."
            raise ManagerError(f"No Flux instance answers{scheduler.place}: {done.describe()}\n{fix}")
        return "".join(re.findall(r"/flux-(\w+)", done.stdout)[-1:]) or super().cluster_name(scheduler)

    @property
    def uses_own_job(self) -> bool:
        return "FLUX_URI" in os.environ and "FLUX_JOB_ID" not in os.environ and not (self.via or self.prefix)

    def resources(self, job: Job) -> list[Flag]:
        time = self.time and f"{math.ceil(self.time)}s"
        return given({"-q": self.partition, "-B": self.account, "-c": self.cpus, "-g": self.gpus, "-t": time})

    def job_flags(self, job: Job) -> list[Flag]:
        waits = [f"after{kind}:{id}" for kind, ids in {"ok": job.after, "any": job.after_any}.items() for id in ids]
        name, lanes = job.name, []
        if job.max_running and job.max_running < (job.array or 1):
            # Flux runs only one singleton of a name at a time, so the elements share as many names as may run.
            name, lanes = name + "[{0.lane}]", [f"--define=lane=int(x)%{job.max_running}", "--dependency=singleton"]
        own = [f"--job-name={name}", "--input=/dev/null", "--output=/dev/null", "--env=WORKERS_JOB={{id.dec}}"]
        own += ["--env=WORKERS_ARRAY_INDEX={0}", *lanes, *(f"--dependency={wait}" for wait in waits)]
        return [[flag] for flag in own]

    def submit_command(self, job: Job) -> list[str]:
        # Only `flux batch` reads directives. There -n counts slots, which here are the cores of the one task.
        theirs = [(self.flag_name(flag[0]), flag) for flag in self.template_flags(job)]
        slots = [["-c", re.sub(r"\D", "", "".join(flag))] for name, flag in theirs if name in ("-n", "--nslots")]
        self._check(kept := [flag for name, flag in theirs if name not in self.reserved])
        # With PMI on, an MPI library in a call would look for a descriptor that the runner does not have.
        first = [word for flag in [["--ntasks=1", "-o", "pmi=off"], *slots, *kept] for word in flag]
        return [*self.submit, *first, *super().submit_command(job)[len(self.submit) :]]

    def identity(self, job: Job) -> Identity:
        return Identity("$WORKERS_JOB", "$WORKERS_ARRAY_INDEX")

    def preamble(self, job: Job, time_limit: float | None, cluster: str) -> str:
        # Only Flux knows the limit when it comes from a queue's default, or from the end of the allocation.
        usual = f"$((_w_left / 10 < {LONGEST_DEFAULT_WARNING:g} ? _w_left / 10 : {LONGEST_DEFAULT_WARNING:g}))"
        warning = usual if self.warn_before is None else f"{self.warn_before:g}"
        return f"""{super().preamble(job, time_limit, cluster)}
if _w_left=$(flux job timeleft 2>/dev/null) && [ "$_w_left" -lt {_NO_LIMIT} ]; then
    export WORKERS_DEADLINE="$(($(date +%s) + _w_left))" WORKERS_WARN_BEFORE="{warning}"
fi"""

    def send(self, scheduler: Scheduler, job: Job, script: str) -> Completed:
        if job.array and job.array > 1 and job.array * len(job.after + job.after_any) > MOST_DEPENDENCIES:
            gate = Job(f"{job.name}.gate", ":", f"{job.log_stem}.gate", after=job.after, after_any=job.after_any)
            done = self.send(scheduler, gate, "#!/bin/sh\n")
            if done.code != 0 or not (ids := self.parse_submission(done, gate)):
                return done
            job = replace(job, after=tuple(ids), after_any=())
        argv, files = self.submit_command(job), {"script": {"mode": 0o100700, "encoding": "utf-8", "data": script}}
        done = scheduler.run(["sh", "-c", _SEND, "sh", str(job.array or 1), *argv], stdin=json.dumps(files))
        return replace(done, argv=tuple(argv))

    def status_command(self, ids: Sequence[str]) -> list[str]:
        return ["flux", "jobs", "--json", "--count=0", *(ids or ["-a"])]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["flux", "cancel", *ids]

    def cancel_named_command(self, name: str) -> list[str]:
        return ["flux", "pkill", "--max-entries=0", rf"name:^{re.escape(name)}(\[\d+\]|\.gate)?$"]

    def cancel_failed(self, done: Completed) -> bool:
        # It also exits with 1 if nothing matches.
        return done.code not in (0, 1) or bool(re.search("ERROR: (?!.*(is inactive|unknown job id))", done.stderr))

    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        found = re.findall(rf"^\W*[ƒf]([{_BASE_58}]+)$", done.stdout, re.MULTILINE)
        return [str(reduce(lambda number, digit: number * 58 + _BASE_58.index(digit), id, 0)) for id in found]

    def parse_status(self, done: Completed) -> list[JobInfo] | None:
        try:
            answer = json.loads(done.stdout)
        except ValueError:
            return [] if not done.stdout and re.search(r"^JobID \S+ unknown", done.stderr, re.MULTILINE) else None
        return [_read(job) for job in answer.get("jobs", [answer])]


def _read(job: Mapping[str, Any]) -> JobInfo:
    state, node, code = job["state"], job.get("nodelist", ""), None
    fatal = job["exception"] if job.get("exception", {}).get("severity") == 0 else {}
    reason = ": ".join(filter(None, [job.get("result", state), fatal.get("type"), fatal.get("note")]))
    ending = _ENDINGS.get(fatal.get("type", ""))
    if state == "INACTIVE" and not node and not ending:
        fix = "Ask for no more than a node has: see `flux resource list`." if fatal.get("type") == "alloc" else ""
        status = Status(State.ENDED, reason, Ending.NEVER_STARTS, fix)
    elif state == "INACTIVE":
        status = Status(State.ENDED, reason, ending or Ending.EXITED)
        code = None if ending else job.get("returncode")
    elif state in ("RUN", "CLEANUP"):
        status = Status(State.RUNNING, reason, ending)
    elif job.get("urgency") == 0:
        status = Status(State.QUEUED, "held", Ending.NEVER_STARTS, "Find out who holds it, or drop --urgency.")
    else:
        pending = job.get("annotations", {}).get("sched", {}).get("reason_pending")
        why = ", ".join(job.get("dependencies", ())[:3]) or pending
        status = Status(State.QUEUED, f"{state}: {why}" if why else state)
    return JobInfo(str(job["id"]), status, job.get("name", "").partition("[")[0], node, code)

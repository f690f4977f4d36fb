"""Slurm, described for the shared batch code."""

import contextlib
import copy
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar, Unpack, cast, get_args

from managers.batch import BatchManager, BatchOptions, Identity, Job, JobInfo, Scheduler
from managers.batch.commands import Rejected, TooManyJobs, retry_while_away
from managers.batch.job import Room
from managers.batch.manager import one_line
from managers.batch.owned import OwnedJobs
from managers.launch import Ending, Launch, Request, State, Status
from managers.script import script_command, with_input, worker_script
from managers.shell import Completed
from managers.slurm import reports, srun, task, user_flags
from managers.slurm.reports import diagnose, with_task_exits
from managers.slurm.site import QUEUE_IS_FULL, SlurmSite
from managers.units import mebibytes

Mode = Literal["auto", "srun", "sbatch", "array"]

T = TypeVar("T")


class SlurmOptions(BatchOptions, total=False):
    qos: str | None
    cluster: str | None


class SlurmManager(BatchManager):
    """Starts workers on Slurm. Takes the options of `BatchManager`, and:

    Args:
        n: how many workers. Default: the tasks of the allocation in which the driver runs, or else 1.
        mode: `"srun"` runs one srun beside the driver, `"sbatch"` submits one job for all workers, and `"array"` a job
            for each. `"auto"` is srun, but sbatch in a named cluster or with a template, and an array for a group
            that scales. Inside an allocation srun makes a step of it, unless `partition`, `time`, `account`, `qos`,
            `cluster`, `prefix` or `via` is given.
        qos: the quality of service.
        cluster: another cluster, as for Slurm's `-M`.

    Raises:
        TypeError: an unknown option.
        ValueError: a value that cannot work.

    Options:
        - `options` go to srun or sbatch, by mode. Flags for the name, array, input, output and cluster are refused, as
          are `--label`, `--wait` and `--wrap`.
        - GPUs that `options` asks for are shared equally among a node's workers.
        - Slurm enforces the sum of `memory` over a job's workers on a node. A site's OOMKillStep is turned off for
          these jobs, so a worker outlives a call that runs out of memory.
        - Without `time`, the limit is the allocation's or the partition's. A limit that a QOS sets is known only from
          Slurm 23.02.

    Inside an allocation:
        - If the job names no number of tasks, as with `--exclusive`, `n` defaults to its CPUs.
        - A heterogeneous job gives its first part, or the one that `options="--het-group=1"` names.
        - Steps overlap, so they never wait for the driver's own step or for each other.
        - The job's SLURM_* variables do not reach a new job.

    Inside a call, SLURM_PROCID and SLURM_LOCALID are the worker's own. Workers are not one parallel program, so in a
    step SLURM_NTASKS is unset. PyTorch Lightning then runs as it does on a laptop, and MPI starts alone unless
    `options` has `--mpi`.

    When things go wrong:
        - At preemption, `should_stop()` turns true as the grace time begins. Slurm signals only steps then, so a job
          of one worker, or a detached job, runs a small step named `warnings`. On a node without srun, the warning
          comes only when the grace time is over.
        - A requeued batch job joins again, with new worker ids. A preemption that left no trace in the queue or the
          log is reported as a requeue.
        - A failed node loses only its own workers. In sbatch mode, the first node's failure ends the whole job.
        - A held job fails the launch, unless you held it yourself.
        - While the controller is down, running workers carry on. Submitting is retried for 30 seconds, and cancelling
          for ten minutes. After the driver is killed, the janitor tries for about ten seconds.
        - After "Socket timed out", a batch job is looked for by its name, or else submitted again, up to three tries
          in all. An earlier try that turns up late is cancelled.
        - A step can linger for a while if the driver is killed while Slurm is launching its tasks.
        - Under proctrack/linuxproc, a `setup` command that starts at the instant of a cancellation can escape it.

    For workers, a batch job runs one srun and no other Slurm command. The room for an array is found with `sbatch
    --test-only`: once for a detached map, and about ten more times if it does not fit. Under MaxSubmitJobs, a group
    tries for its remaining jobs at growing intervals of up to a minute.
    """

    option_types = SlurmOptions
    system, program, marker = "Slurm", "sbatch", "#SBATCH"
    usual_folders = (
        *("/usr/bin", "/usr/local/bin", "/opt/slurm/bin", "/usr/local/slurm/bin", "/opt/slurm/current/bin"),
        *("/cm/shared/apps/slurm/current/bin", "/opt/software/slurm/bin"),
    )
    away_pattern = r"Unable to contact slurm controller \(connect failure"
    knows_gpu_types = shares_gpus = True
    _sharing = ""
    """Shell lines with which each task starts several workers."""
    full_pattern = QUEUE_IS_FULL
    fixes: Mapping[str, str] = {
        QUEUE_IS_FULL: "Wait for some of your jobs to end, or put all workers into one job with mode='sbatch'.",
        "nvalid partition": "Pass partition= one of those that `sinfo -s` lists.",
        "Invalid account": "Pass account= one of those that `sacctmgr show associations user=$USER` lists.",
        "Invalid qos": "Pass qos= one of those that `sacctmgr show qos` lists.",
        "Invalid job array": "The array may be over MaxArraySize (`scontrol show config`). Ask for fewer at a time.",
        "Unable to create step": "The allocation is too small. Ask for less, or pass time= to get a job of its own.",
        "configuration is not available|Invalid (feature|generic)|More processors|can not be satisfied": (
            "No node has all that. Compare cpus, memory, gpus and options with `sinfo -N -o '%N %c %m %G %f'`."
        ),
        "time limit is invalid": "Pass a time= within the partition's limit, which `sinfo -s` shows.",
        "(unrecognized|invalid) option|t allow an argument": (
            "Correct options=. In the default mode they go to srun, otherwise to sbatch."
        ),
        "talking to (the )?database|No cluster .* known": "Check cluster= against `sacctmgr show clusters`.",
        "contact slurm controller": "Slurm's controller is not answering. Try again when `scontrol ping` says UP.",
    }

    def __init__(self, n: int | None = None, mode: Mode = "auto", **options: Unpack[SlurmOptions]) -> None:
        super().__init__(n, **cast(BatchOptions, options))
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
        if self.template and mode == "srun":
            raise ValueError("a template is a batch script, so it needs the mode 'sbatch' or 'array'")
        self.mode = "sbatch" if self.template and mode == "auto" else mode
        if self.workers_per_gpu > 1:
            self.n = self.n or self.workers_per_gpu
        self.qos = one_line("qos", options.get("qos"))
        self.cluster = one_line("cluster", options.get("cluster"))
        if self.cluster and (self.cluster == "all" or "," in self.cluster):
            raise ValueError(f"cluster names one cluster, not {self.cluster!r}. Add a manager for each.")
        self.user_flags = user_flags.split_flags(self.options)
        self._memory_by_cpu = False
        """Whether the site has refused --mem."""
        self._version: tuple[int, int] | None = None

    def launch(self, request: Request) -> Sequence[Launch]:
        if self.workers_per_gpu > 1:
            return self._launch_sharing(request)
        if self.uses_own_job and (step := retry_while_away(lambda: self._launch_step(request))):
            return [step]
        if self.mode == "srun" or (self.mode == "auto" and not request.elastic and not request.lasting):
            return [self.persistently(request, lambda named: retry_while_away(lambda: self._launch_job(named)))]
        return super().launch(request)

    def script(self) -> str:
        if self.workers_per_gpu > 1:
            return self._of_whole_gpus(self.n or 1).script()
        if self.mode in ("sbatch", "array"):
            return super().script()
        request = self.sample_request()
        job = Job(request.name, "", "", tasks=self.n or 1)
        step = self.uses_own_job and self._step_flags(job, os.environ["SLURM_JOB_ID"], self.cpus or 1)
        lines = f"{self.preamble(job, self.time, '')}\n{self.task_script(request, 'DRIVER_ADDRESS')}"
        command = shlex.join(["srun", *(step or self.srun_flags(job, {} if self.via else os.environ))])
        return f"# Each task of this command runs the lines below:\n# {command}\n{lines}\n"

    def resources(self, job: Job) -> list[str]:
        """The flags that say what a new job asks for, in every mode. Override this to apply a site's rules."""
        whole = job.tasks == 1
        by_node = whole and not self._memory_by_cpu
        memory = self.memory and f"{mebibytes(self.memory if by_node else -(-self.memory // (self.cpus or 1)))}M"
        asked = {
            "ntasks": job.tasks,
            "cpus-per-task": self.cpus,
            "mem" if by_node else "mem-per-cpu": memory,
            "gres" if whole else "gpus-per-task": self.gpus and (f"gpu:{self._gpus()}" if whole else self._gpus()),
            "time": self.time and math.ceil(self.time / 60),
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
        }
        return [f"--{name}={value}" for name, value in asked.items() if value]

    def directives(self, job: Job) -> list[str]:
        return [user_flags.as_directive(flag) for flag in self._sbatch_flags(job)]

    def identity(self, job: Job) -> Identity:
        restarts = "${SLURM_RESTART_COUNT:-0}"
        if job.array:
            return Identity("${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID", "$SLURM_ARRAY_TASK_ID", restarts)
        return Identity("$SLURM_JOB_ID", restarts=restarts)

    def submit_command(self, job: Job) -> list[str]:
        # The directives again, since only here do they beat the SBATCH_ variables that a site or a profile has set.
        return ["sbatch", "--parsable", *(word for flag in self._sbatch_flags(job) for word in flag)]

    def status_command(self, ids: Sequence[str]) -> list[str]:
        jobs = sorted({id.partition("_")[0] for id in ids})
        return self.squeue(f"--jobs={','.join(jobs)}" if 0 < len(jobs) <= 1000 else "--me")

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["scancel", *self._on_cluster(), "--quiet", *ids]

    def cancel_named_command(self, name: str) -> list[str]:
        # Root's scancel would otherwise take any user's job of that name.
        return ["sh", "-c", 'exec "$@" --user="$(id -u)"', "sh", *self.cancel_command([f"--name={name}"])]

    def cancel_failed(self, done: Completed) -> bool:
        return done.code != 0 and not re.search("Invalid job id|already complet", done.stderr)

    def requeue_command(self) -> list[str]:
        return ["scontrol", "requeue"]

    def warning_command(self) -> list[str]:
        # Only steps hear the start of a preemption's grace time, and --signal.
        return ["srun", *task.HELPER_STEP, "--job-name=warnings", "/bin/sh", "-c", task.PRINT_WARNINGS]

    def recognize(self, scheduler: Scheduler) -> None:
        self._version = self._version or self._site(scheduler).version()

    def compose(self, job: Job, time_limit: float | None, cluster: str) -> str:
        script = super().compose(job, time_limit, cluster)
        return user_flags.without_login_mode(script) if self._is_at_least(25, 5) else script

    def room(self, scheduler: Scheduler, job: Job) -> Room | None:
        def trial(size: int) -> tuple[list[str], str]:
            empty = replace(job, body=":", array=size, after=(), after_any=())
            return self.submit_command(empty), self.compose(empty, None, "")

        return self._site(scheduler).room(trial, job.array or 1)

    def in_a_form_accepted(self, submit: Callable[[], T]) -> T:
        try:
            return submit()
        except Rejected as first:
            # Sites that refuse --mem each say so in their own words.
            if self._memory_by_cpu or " --mem=" not in str(first) or not self.memory or isinstance(first, TooManyJobs):
                raise
            self._memory_by_cpu = True
            try:
                return submit()
            except Rejected as second:
                if set(_complaints(first)) - set(_complaints(second)):
                    raise  # --mem was one obstacle, and this is the next
                self._memory_by_cpu = False
                raise first from None

    def explain_refusal(self, scheduler: Scheduler, done: Completed) -> str:
        if done.argv[0] not in ("sbatch", "srun"):
            return ""
        return self._site(scheduler).exceeded_limits(self._as_slurm_reads(scheduler, done.argv[1:]))

    def look_closer(self, scheduler: Scheduler, jobs: Sequence[JobInfo]) -> Iterable[JobInfo]:
        site = self._site(scheduler)
        for info in jobs:
            if isinstance(info, reports.SlurmJobInfo) and info.status.ending is Ending.NEVER_STARTS:
                asked = self.submit_command(Job("any", "", "", tasks=info.tasks or 1))[1:]
                yield site.reconsider(info, self._as_slurm_reads(scheduler, [*asked, f"--partition={info.partition}"]))

    def parse_submission(self, done: Completed, job: Job) -> list[str]:
        # Sites print banners and quotas around the id, and wrappers drop --parsable.
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", done.stdout, re.MULTILINE)
        return [f"{found[-1]}_{index}" for index in range(job.array)] if found and job.array else found[-1:]

    def parse_status(self, done: Completed) -> list[reports.SlurmJobInfo] | None:
        return reports.parse_squeue(done.stdout) if done.code == 0 or "Invalid job id" in done.stderr else None

    def command_environment(self, inherited: Mapping[str, str]) -> dict[str, str | None]:
        # Where a site sets OOMKillStep, one call that runs out of memory would end every worker of the step.
        changes = dict.fromkeys(user_flags.harmful_variables(inherited)) | {"SLURM_OOM_KILL_STEP": "0"}
        if self.uses_own_job:  # without these, srun finds no part of a heterogeneous job
            changes = {name: value for name, value in changes.items() if "_HET_" not in name}
        if (file := inherited.get("SLURM_CONF")) and not self.via:
            changes["SLURM_CONF"] = os.path.abspath(file)
        if inherited.get("SLURM_MPI_TYPE", "none") != "none":  # for the srun of a call, though workers start without
            changes["WORKERS_MPI_TYPE"] = inherited["SLURM_MPI_TYPE"]
        if "SBATCH_CLUSTERS" in inherited and not self.uses_own_job:  # the other commands must look there too
            changes["SLURM_CLUSTERS"] = inherited["SBATCH_CLUSTERS"]
        return changes

    def cluster_name(self, scheduler: Scheduler) -> str:
        if self.cluster or not self.prefix:
            return self.cluster or ""
        done = scheduler.run(["scontrol", "show", "config"])
        if found := re.search(r"^ClusterName\s*=\s*(\S+)", done.stdout, re.MULTILINE):
            return found[1]
        raise scheduler.refusal(done)

    def time_limit(self, scheduler: Scheduler) -> float | None:
        native = self.mode in ("auto", "srun")

        def exported(name: str) -> str | None:
            variables = scheduler.environment
            return (native and variables.get(f"SLURM_{name}")) or variables.get(f"SBATCH_{name}")

        if self.time and not self._flag("--time", "-t"):
            return self.time
        if given := self._flag("--time", "-t") or exported("TIMELIMIT"):
            return reports.seconds(given) or None
        if self.template:
            return None
        return self._site(scheduler).default_time(
            self._flag("--partition", "-p") or self.partition or exported("PARTITION")
        )

    def preamble(self, job: Job, time_limit: float | None, cluster: str) -> str:
        lines = super().preamble(job, time_limit, cluster)
        return lines if self.time else f"{lines}\n{task.deadline_from_slurm(self.warn_before)}"

    def worker_environment(self) -> dict[str, str]:
        variables = super().worker_environment()
        if not self.cpus and "WORKERS_CPUS" not in self.env:
            del variables["WORKERS_CPUS"]  # the task knows
        return variables

    def worker_job(self, request: Request, address: str, log_stem: str) -> Job:
        count = request.count or self.n or 1
        # A job of srun's would end with the process that started it, so a named cluster gets the same from sbatch.
        is_one_job = self.mode == "sbatch" or (self.mode == "auto" and request.lasting and not request.elastic)
        if not is_one_job or count == 1:
            body = self.task_script(request, address, secret=request.secret)
            return Job(request.name, body, log_stem, array=None if is_one_job else count, append=False)
        command, env = script_command(self.task_script(request, address))
        flags = shlex.join([*self._step_defaults(), *srun.STEP_FLAGS])
        step = f'srun --ntasks={count} --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" {flags}'
        lines = [
            "trap : TERM USR1 USR2",  # the workers get these themselves, and srun would answer one by killing them
            *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
            with_input(f"{step} {shlex.join(command)}", request.secret),
        ]
        return Job(request.name, "\n".join(lines), log_stem, tasks=count, append=False)

    def read_on_node(self, scheduler: Scheduler, info: JobInfo, command: str) -> str | None:
        if not isinstance(info, reports.SlurmJobInfo):
            return None
        where = [f"--jobid={info.own_id}", f"--nodelist={info.batch_host}", "--immediate=5", "--chdir=/"]
        done = scheduler.run(
            ["srun", *self._on_cluster(), *where, *task.HELPER_STEP, "/bin/sh", "-c", command], timeout=15
        )
        return done.stdout if done.code == 0 and done.stdout else None

    def interpret(self, scheduler: Scheduler, info: JobInfo, before: JobInfo, output: Callable[[], str]) -> Status:
        status = diagnose(info, before, output, self._site(scheduler).node_states)
        return with_task_exits(status, output(), self) if status.exited else status

    def squeue(self, *filters: str) -> list[str]:
        table = ["--noheader", "--all", "--array", "--states=all", f"--Format={reports.SQUEUE_FORMAT}"]
        return ["squeue", *self._on_cluster(), *filters, *table]

    def srun_flags(self, job: Job, variables: Mapping[str, str] | None = None) -> list[str]:
        user = [*self._step_defaults(), *(word for flag in self._fitted(job) for word in flag)]
        own = [f"--job-name={job.name}", f"--ntasks={job.tasks}", *srun.STEP_FLAGS]
        explicit = [*(flag for flag in self.resources(job) if flag not in own), *user, *own]
        return [*self._on_cluster(), *user_flags.from_environment(variables or {}, explicit), *explicit]

    def task_script(self, request: Request, address: str, secret: str | None = None) -> str:
        script = worker_script(self, [*request.args, address], secret=secret, remote=bool(self.via))
        # With a trap, the shell outlasts its running command. If that missed the signal, and Slurm knows a job's
        # processes only by descent, it would be orphaned and never killed.
        outlast = "trap 'exit 143' TERM\n" if self.setup else ""
        return f"{task.VARIABLES}\n{self._sharing}{outlast}{script}"

    def _of_whole_gpus(self, workers: int) -> "SlurmManager":
        """A manager whose tasks each have one GPU, and the CPUs and memory of all the workers that share it."""
        tasks, each = copy.copy(self), min(workers, self.workers_per_gpu)
        tasks.n, tasks.workers_per_gpu = math.ceil(workers / each), 1
        tasks.cpus, tasks.memory = (self.cpus or 1) * each, self.memory and self.memory * each
        tasks.env = {"WORKERS_CPUS": str(self.cpus or 1), "WORKERS_PER_GPU": str(each), **self.env}
        tasks._sharing = f"{task.task_lines(workers, each)}\n"
        return tasks

    def _launch_sharing(self, request: Request) -> Sequence[Launch]:
        left = request.count or self.n or 1
        tasks, each = self._of_whole_gpus(left), min(left, self.workers_per_gpu)
        launches = []
        for launch in tasks.launch(replace(request, count=tasks.n)):
            launches.append(task.SharedTasks(launch, count := min(left, (launch.count or 1) * each), each))
            left -= count
        return launches

    def _launch_job(self, request: Request) -> Launch:
        jobs = OwnedJobs(scheduler := self.connect_for(request), request.name)
        with jobs.submitting():
            self.refuse_missing_folder(scheduler)
            job = Job(request.name, "", "", tasks=request.count or self.n or 1)
            preamble = self.preamble(job, self.time_limit(scheduler), scheduler.cluster)
            running = self._start_srun(scheduler, request, self.srun_flags(job, scheduler.environment), preamble)
            steps = ["squeue", *self._on_cluster(), "--noheader", "--all", "--steps", "--format=%i"]
            try:
                job_id = srun.await_id(scheduler, self.squeue("--me", f"--name={request.name}"), steps, running)
            except BaseException:
                running.stop()
                raise
            jobs.watch([job_id])
            return srun.SrunJob(jobs, job_id, job.tasks, running)

    def _launch_step(self, request: Request) -> Launch | None:
        """Start the workers as a step of the driver's job. None if the job in SLURM_JOB_ID is over."""
        with contextlib.ExitStack() as held:
            scheduler = held.enter_context(self.connect_for(request))
            own_id = os.environ["SLURM_JOB_ID"]
            done = scheduler.run(self.squeue(f"--jobs={own_id}"))
            if (listed := self.parse_status(done)) is None:
                raise scheduler.refusal(done)
            allocation = next((info for info in listed if info.own_id == own_id), None)
            if allocation is None or allocation.status.state is not State.RUNNING:
                return None
            count, cpus = srun.size_step(self, request, allocation)
            job = Job(request.name, "", "", tasks=count)
            preamble = self.preamble(job, allocation.seconds_left, "")
            running = self._start_srun(scheduler, request, self._step_flags(job, own_id, cpus), preamble)
            held.callback(running.stop)
            step = srun.SrunStep(self, scheduler, own_id, count, running, held.pop_all().close)
            if not (self.n or self.cpus or request.count):
                step.remark = srun.why_no_more(self, count, cpus)
            return step

    def _start_srun(self, scheduler: Scheduler, request: Request, words: list[str], preamble: str) -> srun.Srun:
        script = self.task_script(request, scheduler.shell.address(request))
        return srun.Srun(scheduler, request, words, f"{preamble}\n{script}", self.python)

    def _step_flags(self, job: Job, job_id: str, cpus: int) -> list[str]:
        # The driver's own step may hold all the job's CPUs and memory, and a step that does not fit waits in silence.
        memory = f"--mem-per-cpu={mebibytes(-(-self.memory // cpus))}M" if self.memory else "--mem=0"
        gpus = [f"--gpus-per-task={self._gpus()}"] if self.gpus else []
        return [
            *(f"--jobid={job_id}", "--overlap", "--immediate=8", f"--cpus-per-task={cpus}", memory, *gpus),
            *self._step_defaults(),
            *(word for flag in self._fitted(job) for word in flag),
            *(f"--job-name={job.name}", f"--ntasks={job.tasks}", *srun.STEP_FLAGS),
        ]

    def _step_defaults(self) -> list[str]:
        # Under a site's MpiDefault, MPI_Init in one call would wait for every other worker.
        flags = [] if self._flag("--mpi", "--mpi") else ["--mpi=none"]
        if self.gpus and self._is_at_least(23, 11) and not self._flag("--gres-flags", "--gres-flags"):
            flags.append("--gres-flags=allow-task-sharing")  # NCCL opens the GPUs of its node's other ranks
        return flags

    def _fitted(self, job: Job) -> list[list[str]]:
        """The user's flags, with --ntasks-per-node cut to the job's tasks.

        From 26.05 a job with fewer tasks than it asks for each node is queued for ever.
        """
        each = self._flag("--ntasks-per-node", "--ntasks-per-node") or ""
        if each.isdecimal() and int(each) > job.tasks and not self._flag("--ntasks", "-n"):
            return [*self.user_flags, [f"--ntasks-per-node={job.tasks}"]]
        return self.user_flags

    def _sbatch_flags(self, job: Job) -> list[list[str]]:
        own = [f"--job-name={job.name}", "--output=/dev/null", "--error=/dev/null", *self._on_cluster()]
        if job.array:
            own.append(f"--array=0-{job.array - 1}" + (f"%{job.max_running}" if job.max_running else ""))
        if job.tasks > 1:
            own.append("--no-kill")
        if self._is_at_least(24, 11):  # sbatch has no variable for it, and older versions refuse the flag
            own.append("--oom-kill-step=0")
        if job.requeue is not None:
            own.append("--requeue" if job.requeue else "--no-requeue")
        waits = {"afterok": job.after, "afterany": job.after_any}
        if dependency := ",".join(":".join([kind, *ids]) for kind, ids in waits.items() if ids):
            own.append(f"--dependency={dependency}")
        newer = self._is_at_least(25, 5)
        user = [
            ["--get-user-env"] if newer and one[0].startswith("--get-user-env=") else one for one in self._fitted(job)
        ]
        return [*([flag] for flag in self.resources(job)), *user, *([flag] for flag in own)]

    def _as_slurm_reads(self, scheduler: Scheduler, words: Sequence[str]) -> list[list[str]]:
        return user_flags.grouped([*user_flags.from_environment(scheduler.environment, words), *words])

    def _site(self, scheduler: Scheduler) -> SlurmSite:
        return SlurmSite(scheduler, self._on_cluster())

    def _is_at_least(self, *version: int) -> bool:
        return self._version is not None and self._version >= version

    def _gpus(self) -> str:
        return f"{self.gpu_type}:{self.gpus}" if self.gpu_type else str(self.gpus)

    def _on_cluster(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def _flag(self, long: str, short: str) -> str | None:
        return user_flags.value_of(self.user_flags, long, short)

    @property
    def uses_own_job(self) -> bool:
        asked = (self.partition, self.time, self.account, self.qos, self.cluster, self.prefix, self.via)
        flagged = (self._flag("--partition", "-p"), self._flag("--time", "-t"), self._flag("--account", "-A"))
        return self.mode in ("auto", "srun") and bool(os.environ.get("SLURM_JOB_ID")) and not any((*asked, *flagged))


def _complaints(refusal: Rejected) -> list[str]:
    """What Slurm printed, without our own command."""
    return [line.strip() for line in str(refusal).splitlines() if re.search(r"(sbatch|srun): ", line)]

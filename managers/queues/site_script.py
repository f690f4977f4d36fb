"""A template put to work around our own commands.

A template expects `command` to be one simple command, which it may wrap (`srun {{command}}`) or follow with more lines.
Ours is a script that holds a secret. So it becomes a here-document on descriptor 9, before any of the template's lines
run, and `command` is a shell that reads it from there: nothing of it is in argv, the environment or a named file.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from managers.batch import BatchManager, Job
from managers.batch.manager import split_header
from managers.launch import Request
from managers.queues.limits import Limits
from managers.queues.template import Template
from managers.slurm import SlurmManager
from managers.slurm.srun import STEP_FLAGS
from managers.units import mebibytes, parse_size

COMMAND = "bash -s <&9 9<&-"
_PLAIN = re.compile(r"[\w@+=:,./\[\]-]*")
"""Text that means the same in a directive, in a shell word and between quotes."""
_HARMLESS_WORD = re.compile(r"exec|time|env|nohup|then|else|if|[({]|\w+=\S*")


class SiteScript:
    """The `template` option of a manager. Set `manager` before it is called."""

    manager: BatchManager
    limits: Sequence[Limits] = ()
    """The queue's limits. They are here because a registry stores only a manager's options. Older ones stored none."""

    def __init__(self, template: Template, variables: Mapping[str, object], limits: Sequence[Limits]) -> None:
        self._template, self.limits = template, limits
        self._variables = {name: value for name, value in variables.items() if value is not None}
        for name, value in self._variables.items():
            for item in value if isinstance(value, list | tuple) else [value]:
                if not _PLAIN.fullmatch(str(item)):
                    why = "a template cannot quote it. Use letters, digits and @+=:,./[]-_ only."
                    raise ValueError(f"{name}={item!r} cannot go into {template.file}: {why}")
        if re.match(r"\s*#!", template.source) and not re.match(r"\s*#!.*\b(ba|da|k|z)?sh\b", template.source):
            raise template.mistake(template.line_of("#!"), "the script must be for bash, sh, ksh or zsh.")

    def __call__(self, job: Job, body: str) -> str:
        text = self.render(job).lstrip()
        if isinstance(self.manager, SlurmManager):
            text = self._for_slurm(text, job, self.manager.resources(job))
        header, rest = split_header(text)
        end = f"END_OF_{job.name}"
        # The shell that reads this inherits the template's `set -v` if SHELLOPTS is exported.
        ours = f"trap : TERM USR1 USR2\nexec 9<<'{end}'\nset +v\n{{\n{body}exit\n}}\n{end}\n"
        return header + ours + rest

    @property
    def variable_names(self) -> set[str]:
        return self._template.user_variables

    def for_another(
        self, kind: type[BatchManager], options: dict[str, Any], changes: Mapping[str, object]
    ) -> BatchManager:
        """A manager with these options and the same template, whose variables take the `changes` that they name."""
        variables = self._variables | self._template.variables_in(changes)
        kind = SlurmManager if kind is _TasksOfSiteSrun else kind  # the options may call for another form of job
        return with_template(kind, options, self._template, variables, self.limits)

    def render(self, job: Job) -> str:
        manager = self.manager
        text = self._template.render(
            {
                **self._variables,
                "job_name": job.name,
                "working_directory": self._working_directory(),
                "cores": self._cores(job),
                "memory_max": manager.memory and self._memory(manager.memory, job),
                "run_time_max": manager.time and math.ceil(manager.time),
                "dependency_list": None,  # the manager's own directives say what a job waits for
                "command": COMMAND,
            }
        )
        if not _command_lines(text):
            raise self._template.mistake(None, "it never runs {{command}}.")
        return text

    def wrapper(self, job: Job) -> list[str]:
        """The words of the program that the template runs the command with, if any."""
        before = _command_lines(self.render(job))[-1].partition(COMMAND)[0]
        words = re.split(r"&&|\|\||;", before)[-1].split()
        while words and _HARMLESS_WORD.fullmatch(words[0]):
            del words[0]
        return words

    def _cores(self, job: Job) -> int:
        return job.tasks * (self.manager.cpus or 1)

    def _memory(self, each: int, job: Job) -> int | str:
        size = -(-each // (self.manager.cpus or 1)) if self._template.memory_is_per_core else each * job.tasks
        unit = self._template.memory_unit
        return -(-size // parse_size("memory", f"1{unit}")) if unit else f"{mebibytes(size)}M"

    def _working_directory(self) -> str:
        """The template's `working_directory`.

        Our own lines enter the real one in any case, so `.` will do for one that a template might mangle.
        """
        folder = self.manager.cwd or ("." if self.manager.via else os.getcwd())
        return folder if folder.startswith("/") and _PLAIN.fullmatch(folder) else "."

    def _for_slurm(self, text: str, job: Job, ours: list[str]) -> str:
        # Slurm refuses two of these in one job, so the template's goes where ours is another.
        memory_flags = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
        clashing = memory_flags - {flag.partition("=")[0] for flag in ours}

        def edit(line: str) -> str:
            if line.startswith("#SBATCH") and clashing != memory_flags:
                return re.sub(rf"\s({'|'.join(clashing)})[= ]\S+", "", line)
            if line in _command_lines(line):
                # There is a task for each worker, not for each core.
                line = re.sub(rf"(\bsrun\b.*?)\s(?:-n ?|--ntasks[= ]){self._cores(job)}\b", r"\1", line)
                flags = f"--ntasks={job.tasks} --cpus-per-task=${{SLURM_CPUS_PER_TASK:-1}} {' '.join(STEP_FLAGS)}"
                return re.sub(rf"\bsrun(?=\s[^;&|]*{COMMAND})", f"srun {flags}", line, count=1)
            return line

        return "".join(map(edit, _logical_lines(text)))


class _TasksOfSiteSrun(SlurmManager):
    """The manager for a template that runs srun itself. The command is one task, where ours would be a second srun."""

    def worker_job(self, request: Request, address: str, log_stem: str) -> Job:
        body = self.task_script(request, address, secret=request.secret)
        return Job(request.name, body, log_stem, tasks=request.count or self.n or 1, append=False)

    def __repr__(self) -> str:
        return f"SlurmManager({self.n or ''})"


def with_template(
    kind: type[BatchManager],
    options: dict[str, Any],
    template: Template,
    variables: Mapping[str, object],
    limits: Sequence[Limits],
) -> BatchManager:
    """A manager whose jobs come from the template, which has been tried once."""
    script = SiteScript(template, variables, limits)
    options = options | {"template": script}
    if issubclass(kind, SlurmManager) and template.line_of(r"^#SBATCH.*(--cpus-per-task|\s-c)[= ]*\{\{[^}]*\bcores\b"):
        options.setdefault("cpus", 1)  # or every worker would ask for the cores of all
    script.manager = kind(**options)
    wrapper = script.wrapper(Job("sample", "", "", tasks=script.manager.n or 1))
    if wrapper and issubclass(kind, SlurmManager) and options.get("mode") != "array":
        if kind is SlurmManager and "srun" in map(os.path.basename, wrapper):
            script.manager = _TasksOfSiteSrun(**options)
        elif options.get("mode") != "sbatch":
            # Inside a container or under mpirun there may be no srun to start the others with.
            options["mode"] = "array"
            script.manager = kind(**options)
    return script.manager


def _logical_lines(text: str) -> list[str]:
    """The script's lines, with their line ends, and joined where a command goes on after a backslash."""
    return re.findall(r"[ \t]*#.*\n?|(?:.*\\\n)*.*\n?", text)


def _command_lines(text: str) -> list[str]:
    return [line for line in _logical_lines(text) if COMMAND in line and not re.match(r"\s*(#|echo\s[^;&]*<&9)", line)]

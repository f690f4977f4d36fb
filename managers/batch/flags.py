"""Schedulers whose directives are the flags of their submit command: Grid Engine, PBS, LSF and Flux."""

import contextlib
import re
import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Unpack

from managers.base import option_words
from managers.batch.job import Job
from managers.batch.manager import BatchManager, BatchOptions

Flag = list[str]

OWN_NAME = "jobs are found and cancelled by the name that they are given"
OWN_ARRAY = "the array has an element for each worker or item"
OWN_LOG = "use Cluster(log_dir=)"
NO_WAITING = "the submit command must return at once"


class FlagManager(BatchManager):
    """A manager that puts every flag on the submit command line.

    There a flag is exact text, and beats a template's or a site's default.

    Directives repeat ours for the reader, except those with quotes or spaces, which each scheduler reads its own way.
    """

    submit: Sequence[str]
    """The submit command, without the job's flags."""
    reserved: Mapping[str, str] = {}
    """Flags that `options` may not hold, and why."""
    directive_pattern = ""
    """A pattern for the start of a template's directive, where `marker` is not the only spelling."""

    def __init__(self, n: int | None = None, **options: Unpack[BatchOptions]) -> None:
        super().__init__(n, **options)
        self.user_flags = split_options(self.options)
        for word, *_ in self.user_flags:
            if (name := self.flag_name(word)) in self.reserved:
                raise ValueError(f"options cannot hold {name}: {self.reserved[name]}")

    @abstractmethod
    def resources(self, job: Job) -> list[Flag]:
        """The flags that say what a job asks for. Override this to apply a site's rules."""

    @abstractmethod
    def job_flags(self, job: Job) -> list[Flag]:
        """The flags for the job's name, output, array, dependencies and requeueing."""

    def flag_name(self, word: str) -> str:
        """A flag's first word without its value, for a scheduler that lets the two be joined."""
        return word

    def template_flags(self, job: Job) -> list[Flag]:
        """The template's directives, so that ours can fit in with the site's. Unreadable ones are left out."""
        text, flags = self.template(job, ":") if self.template else "", []
        for line in re.findall(rf"^[ \t]*{self.directive_pattern or re.escape(self.marker)}(.*)", text, re.MULTILINE):
            with contextlib.suppress(ValueError):
                flags += split_options([shlex.join(shlex.split(line, comments=True))])
        return flags

    def directives(self, job: Job) -> list[str]:
        # Not the user's, since not every flag bears repeating: for Grid Engine, a second -h undoes the first.
        ours = [*self.resources(job), *self.job_flags(job)]
        plain = (flag for flag in ours if re.fullmatch(r"[\w@%+=:,./\[\]-]+", "".join(flag)))
        return [" ".join(f'"{word}"' if "[" in word else word for word in flag) for flag in plain]

    def submit_command(self, job: Job) -> list[str]:
        flags = [*self.resources(job), *self.user_flags, *self.job_flags(job)]
        return [*self.submit, *(word for flag in flags for word in flag)]

    def script(self) -> str:
        job = self.worker_job(self.sample_request(), "", "")
        return f"{super().script()}\n# Submitted with: {shlex.join(self.submit_command(job))}\n"


def given(flags: Mapping[str, object]) -> list[Flag]:
    """The words of each flag that has a value. A name may end in the start of the value, as in `-l h_rt=`."""
    parts = ((*name.partition(" ")[::2], value) for name, value in flags.items() if value)
    return [[flag, f"{start}{value}"] for flag, start, value in parts]


def split_options(items: Sequence[str]) -> list[Flag]:
    """The words of each flag, split as a shell would but with nothing expanded."""
    flags: list[Flag] = []
    for item in items:
        for word in option_words(item):
            if re.match(r"--?[A-Za-z]", word):
                flags.append([word])
            elif flags:
                flags[-1].append(word)
            else:
                raise ValueError(f"options: {word!r} is not a flag. Write each as on the command line, with its `-`.")
    return flags

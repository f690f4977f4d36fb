"""Slurm's flags: those a user gives, and those it would take from the environment."""

import itertools
import re
from collections.abc import Mapping, Sequence

from managers.base import option_words

_OURS = {
    ("--job-name", "-J"): "jobs are found and cancelled by the name that they are given",
    ("--array", "-a"): "use mode='array'",
    ("--clusters", "-M"): "use cluster=",
    ("--output", "-o"): "use Cluster(log_dir=)",
    ("--error", "-e"): "use Cluster(log_dir=)",
    ("--input", "-i"): "workers read their secret there",
    ("--label", "-l"): "output is labelled with the worker's id already",
    ("--wait", "-W"): "it would stop workers that are still needed",
    ("--wrap", "--wrap"): "use setup=",
}
# They would change what is printed, or where it goes.
_ALWAYS_DROPPED = re.compile(
    r"S(QUEUE|CANCEL|INFO)_\w+|SBATCH_(ARRAY_INX|WAIT|ERROR)|SRUN_(ERROR|INPUT|OUTPUT)"
    r"|SLURM_(LABELIO|TIME_FORMAT|STD(IN|OUT|ERR)MODE|JOB_?ID|JOB_END_TIME|MEM_PER_\w+|UNBUFFEREDIO)"
)
# Inside a job, these describe that job, and sbatch and srun would take them as requests for the next.
_OF_THE_JOB = re.compile(r"(SLURM|SRUN)_\w+|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_OF_THE_USER = re.compile(r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|ACCOUNT|PARTITION|QOS|RESERVATION)")

# srun knows these under SLURM_. The others that sbatch reads are about scripts, arrays and output.
_FLAG_OF_VARIABLE = {
    "TIMELIMIT": "--time",
    "MEM_PER_NODE": "--mem",
    "BURST_BUFFER": "--bb",
    **{
        name: "--" + name.lower().replace("_", "-")
        for name in (
            *("ACCOUNT", "PARTITION", "QOS", "RESERVATION", "WCKEY", "CONSTRAINT", "CLUSTER_CONSTRAINT", "EXCLUSIVE"),
            *("MEM_PER_CPU", "MEM_PER_GPU", "GRES", "GRES_FLAGS", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"),
            *("CPUS_PER_GPU", "HINT", "THREADS_PER_CORE", "CORE_SPEC", "DISTRIBUTION", "NETWORK"),
        )
    },
}
# Of each of these sets Slurm takes only one.
_RIVALS = (
    {"--mem", "--mem-per-cpu", "--mem-per-gpu"},
    {"--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task"},
    {"--cpus-per-task", "-c", "--cpus-per-gpu"},
)


def split_flags(items: Sequence[str]) -> list[list[str]]:
    """The words of each flag. An unquoted value after `--name=` is kept as it stands, up to the next flag."""
    flags: list[list[str]] = []
    for item in items:
        whole = re.fullmatch(r"--[\w-]+=(?!['\"]).*", item) and not re.search(r"\s--?[A-Za-z]", item)
        for word in [item] if whole else option_words(item):
            if word.startswith("-"):
                flags.append([word])
            elif flags and len(flags[-1]) == 1 and not re.match(r"--.*=", flags[-1][0]):
                flags[-1].append(word)
            else:
                raise ValueError(f"options: {word!r} is not a flag. Write each like '--constraint=fast'.")
    for names, why in _OURS.items():
        if value_of(flags, *names) is not None:
            raise ValueError(f"options cannot hold {names[0]}: {why}")
    return flags


def value_of(flags: Sequence[Sequence[str]], long: str, short: str) -> str | None:
    """The last value given for a flag."""
    for first, *rest in reversed(flags):
        if first in (long, short):
            return "".join(rest)
        for start in (f"{long}=", *([short] if short != long else [])):
            if first.startswith(start):
                return first.removeprefix(start)
    return None


def from_environment(variables: Mapping[str, str], explicit: Sequence[str]) -> list[str]:
    """Flags for what SBATCH_ variables ask. Put them first, so that the `explicit` words overrule them."""
    taken = {word.partition("=")[0] for word in explicit}
    taken.update(*(rivals for rivals in _RIVALS if rivals & taken))
    values = {flag: variables.get(f"SBATCH_{name}") for name, flag in _FLAG_OF_VARIABLE.items()}
    taken.update(flag for name, flag in _FLAG_OF_VARIABLE.items() if f"SLURM_{name}" in variables)
    return [f"{flag}={value}" for flag, value in values.items() if value and flag not in taken]


def grouped(words: Sequence[str]) -> list[list[str]]:
    """Each flag of a command line with the words that follow it."""
    starts = [index for index, word in enumerate(words) if word.startswith("-")]
    return [list(words[start:end]) for start, end in itertools.pairwise([*starts, len(words)])]


def without_login_mode(script: str) -> str:
    """The script without the mode in `--get-user-env=L`. Many templates have it, and from 25.05 sbatch refuses it."""
    return re.sub(r"(?m)^(#SBATCH\s.*--get-user-env)=\S*", r"\1", script)


def as_directive(words: Sequence[str]) -> str:
    """A flag's words, quoted for a directive. Outside double quotes, sbatch splits at spaces and stops at `#`."""
    return " ".join(
        '"{}"'.format(re.sub(r'(["\\])', r"\\\1", word)) if re.search(r"""[\s#'"\\]""", word) else word
        for word in words
    )


def harmful_variables(inherited: Mapping[str, str]) -> list[str]:
    in_job = "SLURM_JOB_ID" in inherited
    return [
        name
        for name in inherited
        if _ALWAYS_DROPPED.fullmatch(name)
        or (in_job and _OF_THE_JOB.fullmatch(name) and not _OF_THE_USER.fullmatch(name))
    ]

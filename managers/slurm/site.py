"""Questions about a site's Slurm: its version, its limits, and whether a job that it holds back can ever start."""

import bisect
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from managers.batch import JobInfo, Scheduler
from managers.batch.job import Room
from managers.launch import Ending
from managers.slurm import reports, user_flags
from managers.units import clock

# Which of a partition's limits a request is over. Slurm itself says only that there is one.

NODE_FORMAT = "%R|%c|%m|%G"
"""The format in which sinfo lists each node's partition, CPUs, memory and GPUs."""


class JobNeeds(NamedTuple):
    """What a job asks for. The sizes are those of one task, and memory is in MiB. 0 where nothing is asked."""

    tasks: int
    nodes: int
    seconds: float
    cpus: int
    memory: int
    gpus: int

    @classmethod
    def of(cls, given: Sequence[Sequence[str]]) -> "JobNeeds":
        def value(long: str, short: str | None = None) -> str:
            return user_flags.value_of(given, long, short or long) or ""

        cpus = _count(value("--cpus-per-task", "-c")) or 1
        each = value("--gpus-per-task") or value("--gpus-per-node")
        return cls(
            tasks=_count(value("--ntasks", "-n")) or 1,
            nodes=_count(value("--nodes", "-N")),
            seconds=reports.seconds(value("--time", "-t")) or 0,
            cpus=cpus,
            memory=_mebibytes(value("--mem")) or _mebibytes(value("--mem-per-cpu")) * cpus,
            gpus=_count(each.rpartition(":")[2]) or _gpus(value("--gres")),
        )


def exceeded(needs: JobNeeds, chosen: str | None, partitions: str, nodes: str) -> list[str]:
    """A sentence for each limit exceeded, from `scontrol --oneliner show partition` and sinfo.

    The list is empty if a partition fits.
    """
    rows = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in partitions.splitlines() if "PartitionName=" in line]
    wanted = [row for row in rows if (row["PartitionName"] in chosen.split(",") if chosen else row["Default"] == "YES")]
    found = [list(_over(needs, row, nodes)) for row in wanted]
    return [sentence for sentences in found for sentence in sentences] if all(found) else []


def _over(needs: JobNeeds, partition: dict[str, str], listing: str) -> Iterator[str]:
    name = partition["PartitionName"]
    nodes = [row[1:] for line in listing.splitlines() if len(row := line.split("|")) == 4 and row[0] == name]

    def least(key: str, *others: int) -> int:
        return min(filter(None, [_count(partition.get(key, "")), *others]), default=0)

    if 0 < (longest := reports.seconds(partition.get("MaxTime", "")) or 0) < needs.seconds:
        yield f"{name} allows {_clock(longest)}; you asked for {_clock(needs.seconds)}."
    if not nodes:
        return
    cpus = least("MaxCPUsPerNode", max(_count(node[0]) for node in nodes))
    memory = least("MaxMemPerNode", max(_count(node[1]) for node in nodes))
    most_nodes, gpus = least("MaxNodes", len(nodes)), max(_gpus(node[2]) for node in nodes)
    in_all = least("TotalCPUs", most_nodes * cpus)
    if needs.cpus > cpus:
        yield f"{name} allows {cpus} CPUs on a node; you asked for {needs.cpus}."
    elif needs.tasks * needs.cpus > in_all:
        yield f"{name} allows {in_all} CPUs in a job; you asked for {needs.tasks * needs.cpus}."
    if needs.nodes > most_nodes:
        yield f"{name} allows {most_nodes} nodes; you asked for {needs.nodes}."
    if needs.memory > memory:
        yield f"{name} allows {memory}M of memory on a node; you asked for {needs.memory}M."
    elif 0 < (each := least("MaxMemPerCPU")) * cpus < needs.memory:
        yield f"{name} allows {each}M of memory for each of {cpus} CPUs; you asked for {needs.memory}M."
    if needs.gpus > gpus:
        yield f"{name} allows {gpus} GPUs on a node; you asked for {needs.gpus}."
    elif needs.gpus * needs.tasks > (all_gpus := sum(_gpus(node[2]) for node in nodes)):
        yield f"{name} allows {all_gpus} GPUs in a job; you asked for {needs.gpus * needs.tasks}."


def _clock(seconds: float) -> str:
    return clock(seconds).removeprefix("0")


def _count(text: str) -> int:
    """The number at the start of the text. 0 for UNLIMITED."""
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0


def _mebibytes(text: str) -> int:
    return int(_count(text) * 1024.0 ** ("KMGT".find(text[-1:].upper()) - 1 if text[-1:].isalpha() else 0))


def _gpus(gres: str) -> int:
    """The number of GPUs in a list such as `gpu:a100:4(S:0-1),gpu:2,mps:100`."""
    kinds = [one.removeprefix("gres/").split(":") for one in re.sub(r"\(.*?\)", "", gres).split(",")]
    return sum(int(kind[-1]) if kind[-1].isdigit() else 1 for kind in kinds if kind[0] == "gpu")


# The site

QUEUE_IS_FULL = r"\w*(?:Max|Grp)Submit\w*"
_ARRAY_TOO_LARGE = "Invalid job array"


class SlurmSite:
    """Asks a site's Slurm about itself. `cluster` holds the flag that names another cluster, if there is one."""

    def __init__(self, scheduler: Scheduler, cluster: Sequence[str]) -> None:
        self._scheduler, self._cluster = scheduler, cluster

    def version(self) -> tuple[int, int]:
        found = re.search(r"(\d+)\.(\d+)\.\d", self._scheduler.run(["sinfo", "--version"]).stdout)
        return (int(found[1]), int(found[2])) if found else (0, 0)

    def default_time(self, chosen: str | None) -> float | None:
        """The seconds that a job gets if it asks for no time limit."""
        table = self._ask("sinfo", "--noheader", "--all", "--format=%P|%L|%l")
        limits = [
            reports.seconds(default) or reports.seconds(most)
            for name, star, default, most in re.findall(r"^([^|*\n]+)(\*?)\|(.*)\|(.*)$", table, re.MULTILINE)
            if (name in chosen.split(",") if chosen else star)
        ]
        return min(filter(None, limits), default=None)

    def node_states(self, nodes: str) -> str:
        return self._ask("sinfo", "--noheader", f"--nodes={nodes}", "--format=%T")

    def exceeded_limits(self, given: Sequence[Sequence[str]]) -> str:
        """Sentences on the limits that a job with these flags is over."""
        chosen = user_flags.value_of(given, "--partition", "-p")
        return " ".join(exceeded(JobNeeds.of(given), chosen, *self._partitions_and_nodes))

    def reconsider(self, info: JobInfo, given: Sequence[Sequence[str]]) -> JobInfo:
        """The entry of a job whose reason for waiting looks final, corrected by the site's limits and settings."""
        status = info.status
        limits = self.exceeded_limits(given) if re.search("Partition|BadConstraints|MaxMem", status.reason) else ""
        # The first is also given while nodes are down. The others are given for a while where there is no accounting.
        passing = ("PartitionNodeLimit" in status.reason and not limits) or (
            re.search("Invalid(Account|QOS)", status.reason) and not self._enforces_accounts
        )
        fix = "" if passing else f"{limits} {status.fix}".strip()
        return replace(info, status=replace(status, ending=None if passing else Ending.NEVER_STARTS, fix=fix))

    def room(self, trial: Callable[[int], tuple[list[str], str]], wanted: int) -> Room | None:
        """How many elements the site would take, if fewer than `wanted`.

        Accounts and QOSs each have limits, so the controller is asked. `trial` gives a command and a script.
        """
        limits: dict[int, str] = {}

        def is_refused(size: int) -> bool:
            command, script = trial(size)
            done = self._scheduler.run([*command, "--test-only"], stdin=script)
            if done.code and (found := re.search(f"{QUEUE_IS_FULL}|{_ARRAY_TOO_LARGE}", done.stderr)):
                limits[size] = found[0]
            return size in limits

        if not is_refused(wanted):
            return None
        most = bisect.bisect_left(range(1, wanted), True, key=is_refused)
        if (limit := limits[most + 1]) == _ARRAY_TOO_LARGE:
            return Room(max(most, 1), "MaxArraySize", per_array=True)  # a plain job is no array
        return Room(most, limit, per_array=False)

    @functools.cached_property
    def _partitions_and_nodes(self) -> tuple[str, str]:
        nodes = self._ask("sinfo", "--noheader", "--all", "--Node", f"--format={NODE_FORMAT}")
        return self._ask("scontrol", "--oneliner", "--all", "show", "partition"), nodes

    @functools.cached_property
    def _enforces_accounts(self) -> bool:
        return bool(re.search(r"AccountingStorageEnforce\s*=.*assoc", self._ask("scontrol", "show", "config")))

    def _ask(self, program: str, *words: str) -> str:
        return self._scheduler.run([program, *self._cluster, *words]).stdout

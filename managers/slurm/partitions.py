"""Which of a partition's limits a request is over. Slurm itself says only that there is one."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from managers.slurm import flags, reports
from managers.units import clock

NODE_FORMAT = "%R|%c|%m|%G"
"""For sinfo."""


class Needs(NamedTuple):
    """Of a job. The sizes are those of one task, and memory is in MiB. 0 where nothing is asked."""

    tasks: int
    nodes: int
    seconds: float
    cpus: int
    memory: int
    gpus: int

    @classmethod
    def of(cls, given: Sequence[Sequence[str]]) -> "Needs":
        def value(long: str, short: str | None = None) -> str:
            return flags.value_of(given, long, short or long) or ""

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


def exceeded(needs: Needs, chosen: str | None, partitions: str, nodes: str) -> list[str]:
    """A sentence for each limit, from `scontrol --oneliner show partition` and sinfo. None if a partition fits."""
    rows = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in partitions.splitlines() if "PartitionName=" in line]
    wanted = [row for row in rows if (row["PartitionName"] in chosen.split(",") if chosen else row["Default"] == "YES")]
    found = [list(_over(needs, row, nodes)) for row in wanted]
    return [sentence for sentences in found for sentence in sentences] if all(found) else []


def _over(needs: Needs, partition: dict[str, str], listing: str) -> Iterator[str]:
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
    """The number at the start. 0 for UNLIMITED."""
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0


def _mebibytes(text: str) -> int:
    return int(_count(text) * 1024.0 ** ("KMGT".find(text[-1:].upper()) - 1 if text[-1:].isalpha() else 0))


def _gpus(gres: str) -> int:
    """In a list such as `gpu:a100:4(S:0-1),gpu:2,mps:100`."""
    kinds = [one.removeprefix("gres/").split(":") for one in re.sub(r"\(.*?\)", "", gres).split(",")]
    return sum(int(kind[-1]) if kind[-1].isdigit() else 1 for kind in kinds if kind[0] == "gpu")

"""Questions about a site's Slurm: its version, its limits, and whether a job that it holds back can ever start."""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from managers.batch import JobInfo, Scheduler
from managers.batch.job import Room
from managers.launch import Ending
from managers.slurm import flags, partitions, reports

QUEUE_IS_FULL = r"\w*(?:Max|Grp)Submit\w*"
_ARRAY_TOO_LARGE = "Invalid job array"


class Site:
    """`cluster` holds the flag that names another cluster, if there is one."""

    def __init__(self, scheduler: Scheduler, cluster: Sequence[str]) -> None:
        self._scheduler, self._cluster = scheduler, cluster

    def version(self) -> tuple[int, int]:
        found = re.search(r"(\d+)\.(\d+)\.\d", self._scheduler.run(["sinfo", "--version"]).stdout)
        return (int(found[1]), int(found[2])) if found else (0, 0)

    def default_time(self, chosen: str | None) -> float | None:
        """What a job gets that asks for no time limit."""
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
        chosen = flags.value_of(given, "--partition", "-p")
        return " ".join(partitions.exceeded(partitions.Needs.of(given), chosen, *self._partitions_and_nodes))

    def reconsider(self, info: JobInfo, given: Sequence[Sequence[str]]) -> JobInfo:
        """For a job whose reason for waiting looks final."""
        status = info.status
        limits = self.exceeded_limits(given) if re.search("Partition|BadConstraints|MaxMem", status.reason) else ""
        # The first is also given while nodes are down. The others are given for a while where there is no accounting.
        passing = ("PartitionNodeLimit" in status.reason and not limits) or (
            re.search("Invalid(Account|QOS)", status.reason) and not self._enforces_accounts
        )
        fix = "" if passing else f"{limits} {status.fix}".strip()
        return replace(info, status=replace(status, ending=None if passing else Ending.NEVER_STARTS, fix=fix))

    def room(self, trial: Callable[[int], tuple[list[str], str]], wanted: int) -> Room | None:
        """Accounts and QOSs each have limits, so ask the controller. `trial` gives a command and a script."""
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
        nodes = self._ask("sinfo", "--noheader", "--all", "--Node", f"--format={partitions.NODE_FORMAT}")
        return self._ask("scontrol", "--oneliner", "--all", "show", "partition"), nodes

    @functools.cached_property
    def _enforces_accounts(self) -> bool:
        return bool(re.search(r"AccountingStorageEnforce\s*=.*assoc", self._ask("scontrol", "show", "config")))

    def _ask(self, program: str, *words: str) -> str:
        return self._scheduler.run([program, *self._cluster, *words]).stdout

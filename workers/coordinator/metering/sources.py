"""The workers of equal managers, counted together, so that a report can say what to ask for next time."""

from managers.base import ClusterManager
from workers.protocol.usage import Asked, ManagerUsage

_PRIVATE = ("env", "setup", "prefix", "ssh_command")
"""These may hold secrets, and a report is made to be passed around."""
_LONGEST_VALUE = 60


class Source:
    def __init__(self, asked: Asked) -> None:
        self.workers = self.busy = self.most_workers = self.most_busy = 0
        self.former = ManagerUsage(asked)
        """Of the workers that are gone."""

    def usage(self, present: list[ManagerUsage]) -> ManagerUsage:
        total = self.former._replace(most_workers=self.most_workers, most_busy=self.most_busy)
        for one in present:
            total = total._replace(
                cpus=max(total.cpus, one.cpus),
                queue_wait=max(total.queue_wait, one.queue_wait),
                lifetime=max(total.lifetime, one.lifetime),
                peak_memory=max(total.peak_memory, one.peak_memory),
                cpu_seconds=total.cpu_seconds + one.cpu_seconds,
                shares=total.shares.plus(one.shares),
            )
        return total


def asked_of(manager: ClusterManager) -> Asked:
    args, options = manager.made_with
    given = [*(("", value) for value in args), *options.items()]
    shown = tuple((name, _as_source(name, value)) for name, value in given if value is not None)
    is_scheduler = "memory" in manager.option_types.__annotations__ and hasattr(manager, "partition")
    return Asked(repr(manager).partition("(")[0], shown, is_scheduler, getattr(manager, "memory", None))


def _as_source(name: str, value: object) -> str:
    members = value if isinstance(value, list | tuple) else [value]
    if name in _PRIVATE or not all(type(one) in (str, int, float, bool) for one in members):
        return "..."
    text = repr(value) if '"' in repr(value) else repr(value).replace("'", '"')
    return text if len(text) <= _LONGEST_VALUE else "..."

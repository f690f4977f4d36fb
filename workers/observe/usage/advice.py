"""What to ask for next time, and the usual mistakes."""

import math
from collections.abc import Iterator

from workers.observe.amounts import counted, duration, printable, size
from workers.protocol.usage import FunctionUsage, ManagerUsage, Usage

_TIME_MARGIN, _MEMORY_MARGIN = 1.4, 1.2
"""Workers take no new work in the last tenth of their time, so that margin is the greater."""
_ENOUGH_TO_JUDGE = 0.5
"""Seconds in calls, below which the system's count of CPU time is too coarse."""
_TINY_CALL, _TINY_ITEM, _MANY = 0.001, 20e-6, 1000
_OFTEN, _MUCH_DATA = 4, 16 << 20
_LARGE_SHARE, _WORTH_SAYING = 0.25, 2.0


def as_given(manager: ManagerUsage) -> str:
    return _line(manager.asked.kind, list(manager.asked.options))


def next_time(manager: ManagerUsage) -> str:
    """The manager as it was given, with what the run has shown to be enough."""
    given, changed = list(manager.asked.options), {}
    if manager.asked.is_scheduler:
        changed["time"] = f'"{_time_limit(manager.lifetime * _TIME_MARGIN)}"'
        if manager.peak_memory:
            changed["memory"] = f'"{_memory_limit(manager.peak_memory * _MEMORY_MARGIN)}"'
    if (cpus := _cpus_needed(manager)) < manager.cpus:
        changed["cpus"] = str(cpus)
    if given and given[0][0] == "" and not given[0][1].isdecimal():  # hosts, not a number
        first = [given.pop(0)]
    elif "hosts" in dict(given):
        first = []
    else:
        first = [("", str(manager.most_busy or manager.most_workers))]
    # The new memory holds the largest item, and a max_memory below it would be refused.
    outdated = ("", "n", *changed, *(["max_memory"] if "memory" in changed else []))
    kept = [(name, value) for name, value in given if name not in outdated]
    return _line(manager.asked.kind, [*first, *changed.items(), *kept])


def mistakes(usage: Usage) -> Iterator[str]:
    for manager in usage.managers:
        yield from _of_manager(manager)
    for function in usage.functions:
        yield from _of_function(function)
    shares = usage.shares
    for seconds, advice in (
        (shares.tail, "waiting for the last items. Put the longest items first, split them, or use fewer workers."),
        (shares.idle, "with no work to do. Add the workers later and close them sooner, or use group.adapt."),
        (shares.start_up, "starting workers. Give each more to do, or use fewer."),
        (shares.transfer, "moving calls and results. Return less, or keep large results with remote_keep."),
        (shares.lost, "on calls that were cut off. save_checkpoint lets a call go on from where it was."),
    ):
        if seconds > max(_LARGE_SHARE * sum(shares), _WORTH_SAYING):
            yield f"{seconds / sum(shares):.0%} of the allocation was spent {advice}"


def _of_manager(manager: ManagerUsage) -> Iterator[str]:
    if (needed := _cpus_needed(manager)) < manager.cpus:
        yield (
            f"Each worker asked for {manager.cpus} CPUs, and its calls used {_cpus_used(manager):.1f}."
            f" Pass cpus={needed}, and ask for more workers if you want more speed."
        )
    if manager.asked.memory and 0 < 3 * manager.peak_memory < manager.asked.memory > 1 << 30:
        yield (
            f"Each worker asked for {size(manager.asked.memory)} of memory, and none used more than"
            f" {size(manager.peak_memory)}. A smaller job may start sooner."
        )
    if 0 < manager.most_busy < manager.most_workers:
        yield f"Of {manager.most_workers} workers, no more than {manager.most_busy} had work at one time."


def _of_function(function: FunctionUsage) -> Iterator[str]:
    name, each = printable(function.name), function.seconds / max(function.runs, 1)
    if function.single_calls >= _MANY and each < _TINY_CALL:
        yield (
            f"The {counted(function.single_calls, 'call')} of {name} are too small: at {duration(each)} each, sending"
            " them costs more than running them. Use pmap, which sends them in batches."
        )
    elif function.runs >= _MANY and each < _TINY_ITEM:
        yield (
            f"The {counted(function.runs, 'item')} of {name} are too small: at {duration(each)} each, sending them"
            " costs about as much as running them. Give each item more work."
        )
    if function.times_resent >= _OFTEN and function.resent >= _MUCH_DATA:
        yield (
            f"{name} was sent what looks like the same large argument again and again: {function.times_resent:,} more"
            f" times, {size(function.resent)} in all. Send it once with share(), and pass the handle."
        )


def _cpus_used(manager: ManagerUsage) -> float:
    return manager.cpus * manager.shares.work / (manager.shares.work + manager.shares.unused)


def _cpus_needed(manager: ManagerUsage) -> int:
    """Fewer only if the calls used no more than about half."""
    if manager.shares.work + manager.shares.unused < _ENOUGH_TO_JUDGE * manager.cpus:
        return manager.cpus
    needed = max(1, math.ceil(_cpus_used(manager) - 0.15))
    return needed if 2 * needed <= manager.cpus else manager.cpus


def _time_limit(seconds: float) -> str:
    minutes = math.ceil(seconds / 60) + 1
    if minutes > 180:
        return f"{math.ceil(minutes / 60)}h"
    return f"{minutes if minutes <= 10 else 5 * math.ceil(minutes / 5)}m"


def _memory_limit(count: float) -> str:
    megabytes = 100 * math.ceil(count / (100 << 20))
    return f"{megabytes}M" if megabytes < 10_000 else f"{math.ceil(count / 2**30)}G"


def _line(kind: str, options: list[tuple[str, str]]) -> str:
    return printable(f"{kind}({', '.join(f'{name}={value}' if name else value for name, value in options)})")

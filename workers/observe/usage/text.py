"""The report as plain text, and the parts that the page has in common with it."""

import textwrap
from collections.abc import Sequence

from workers.observe.amounts import counted, duration, printable, size
from workers.observe.usage import advice
from workers.protocol.usage import ManagerUsage, Usage

SHARE_NAMES = ("work", "unused in calls", "start-up", "transfer", "idle", "the tail", "lost work")
FUNCTION_HEADING = ("function", "runs", "failed", "time", "each", "peak memory")
_FUNCTIONS_SHOWN, _LONGEST_NAME, _WIDTH = 12, 32, 80


def render(usage: Usage) -> str:
    if not usage.managers:
        return headline(usage)
    shares = _table([(name, duration(seconds), f"{part:.0%}") for name, seconds, part in share_rows(usage)])
    functions = [(_shortened(name), *rest) for name, *rest in function_rows(usage)]
    left_out = f"\n  and {len(functions) - _FUNCTIONS_SHOWN} more" if len(functions) > _FUNCTIONS_SHOWN else ""
    sections = [
        f"{_wrapped(headline(usage))}\n{shares}",
        _table([FUNCTION_HEADING, *functions[:_FUNCTIONS_SHOWN]]) + left_out if functions else "",
        *(
            f"{advice.as_given(one)}\n{_wrapped(summary(one), '  ')}\n  Next time: {advice.next_time(one)}"
            for one in usage.managers
        ),
        "\n".join(f"- {mistake}" for mistake in advice.mistakes(usage)),
    ]
    return "\n\n".join(filter(None, sections))


def headline(usage: Usage) -> str:
    if not usage.managers:
        return "No worker has joined, so nothing was used."
    work, allocated = usage.shares.work, sum(usage.shares)
    return (
        f"{work / allocated:.0%} of the allocated CPU time did work: {duration(work)} of {duration(allocated)},"
        f" in a run of {duration(usage.seconds)}."
    )


def summary(manager: ManagerUsage) -> str:
    wait = f"Queue wait {duration(manager.queue_wait)}. " if manager.asked.is_scheduler else ""
    return (
        f"{wait}{counted(manager.most_workers, 'worker')} with {counted(manager.cpus, 'CPU')} each, for up to"
        f" {duration(manager.lifetime)}. CPU time used {manager.cpu_seconds:,.1f} s of {sum(manager.shares):,.1f} s."
        f" Peak memory of a worker {size(manager.peak_memory)}."
    )


def share_rows(usage: Usage) -> list[tuple[str, float, float]]:
    """Name, seconds, and part of the whole."""
    shares = usage.shares
    return [(name, seconds, seconds / (sum(shares) or 1)) for name, seconds in zip(SHARE_NAMES, shares, strict=True)]


def function_rows(usage: Usage) -> list[tuple[str, ...]]:
    return [
        (
            printable(one.name),
            f"{one.runs:,}",
            f"{one.failures:,}" if one.failures else "",
            duration(one.seconds),
            duration(one.seconds / one.runs) if one.runs > 0 else "",
            size(one.peak_memory) if one.peak_memory else "",
        )
        for one in sorted(usage.functions, key=lambda one: -one.seconds)
    ]


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows)


def _wrapped(text: str, indent: str = "") -> str:
    """Between sentences, so that a figure stays with its name."""
    return textwrap.indent(text if len(text) <= _WIDTH else text.replace(". ", ".\n"), indent)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"

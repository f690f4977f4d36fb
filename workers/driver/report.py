"""The report of what a run has used: its advice, as text, and as a page."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources

import jinja2

from workers.observe.text import counted, duration, printable, size
from workers.protocol.views import LOST, START_UP, Bar, Example, Failures, FunctionUsage, ManagerUsage, Usage

# What to ask for next time, and the usual mistakes.

_TIME_MARGIN, _MEMORY_MARGIN = 1.4, 1.2
"""The margins on suggested limits. That for time is greater, as workers take no new work in their last tenth."""
_ENOUGH_TO_JUDGE = 0.5
"""Seconds in calls, below which the system's count of CPU time is too coarse."""
_TINY_CALL, _TINY_ITEM, _MANY = 0.001, 20e-6, 1000
_OFTEN, _MUCH_DATA = 4, 16 << 20
_LARGE_SHARE, _WORTH_SAYING = 0.25, 2.0


def as_given(manager: ManagerUsage) -> str:
    return _line(manager.asked.kind, list(manager.asked.options))


def next_time(manager: ManagerUsage) -> str:
    """The advice for the next run. It names only what to change, since some other options are not known here."""
    asked, cpus = manager.asked, _cpus_needed(manager)
    workers = counted(manager.most_workers if manager.has_lent else manager.most_busy or manager.most_workers, "worker")
    changed = {"time": _time_limit(manager.lifetime * _TIME_MARGIN)} if asked.is_scheduler else {}
    if asked.is_scheduler and asked.reserves_memory and manager.peak_memory:
        changed["memory"] = _memory_limit(_memory_needed(manager))
    if asked.is_in_own_job:
        memory = f" and {changed['memory']}" if "memory" in changed else ""
        return f"a job of {changed['time']} with {workers}, each with {counted(cpus, 'CPU')}{memory}"
    options = [f'{name}="{value}"' for name, value in changed.items()] + [f"cpus={cpus}"] * (cpus < manager.cpus)
    if "memory" in changed and "max_memory" in dict(asked.options):  # one below the new memory would be refused
        options.append("max_memory=None")
    return f"{workers}, with {', '.join(options)}" if options else workers


def _memory_needed(manager: ManagerUsage) -> float:
    if manager.ran_out_of_memory:  # its peak is then only how far it got
        return 2 * max(manager.peak_memory, manager.asked.memory or 0)
    return manager.peak_memory * _MEMORY_MARGIN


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
    if manager.ran_out_of_memory:
        yield "A worker ran out of memory, so how much is enough is not known. The suggestion is twice what it had."
    elif manager.asked.memory and 0 < 3 * manager.peak_memory < manager.asked.memory > 1 << 30:
        yield (
            f"Each worker asked for {size(manager.asked.memory)} of memory, and none used more than"
            f" {size(manager.peak_memory)}. A smaller job may start sooner."
        )
    if 0 < manager.most_busy < manager.most_workers and not manager.has_lent:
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
    """How many CPUs to suggest for each worker. It is fewer only if the calls used no more than about half."""
    if manager.has_lent or manager.shares.work + manager.shares.unused < _ENOUGH_TO_JUDGE * manager.cpus:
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


# The report as plain text, and the parts that the page has in common with it.

SHARE_NAMES = ("work", "unused in calls", "start-up", "transfer", "idle", "the tail", "lost work")
FUNCTION_HEADING = ("function", "runs", "failed", "time", "each", "peak memory")
_FUNCTIONS_SHOWN, _EXAMPLES_SHOWN, _LONGEST_NAME, _WIDTH = 12, 3, 32, 80


def as_plain_text(usage: Usage) -> str:
    if not usage.managers:
        return headline(usage)
    shares = _table([(name, duration(seconds), f"{part:.0%}") for name, seconds, part in share_rows(usage)])
    functions = [(_shortened(name), *rest) for name, *rest in function_rows(usage)]
    left_out = f"\n  and {len(functions) - _FUNCTIONS_SHOWN} more" if len(functions) > _FUNCTIONS_SHOWN else ""
    sections = [
        f"{_wrapped(headline(usage))}\n{shares}",
        _table([FUNCTION_HEADING, *functions[:_FUNCTIONS_SHOWN]]) + left_out if functions else "",
        _listed("Slowest", [f"{duration(one.seconds)}  {named(one)}" for one in usage.slowest[:_EXAMPLES_SHOWN]]),
        _listed("Failures", list(map(_first_of, usage.failures[:_FUNCTIONS_SHOWN])), len(usage.failures)),
        *(f"{as_given(one)}\n{_wrapped(summary(one), '  ')}\n  Next time: {next_time(one)}" for one in usage.managers),
        "\n".join(f"- {mistake}" for mistake in mistakes(usage)),
    ]
    return "\n\n".join(filter(None, sections))


def named(example: Example) -> str:
    call = printable(example.call or example.function)
    return call if example.item is None else f"item {example.item}, {call}"


def _first_of(failures: Failures) -> str:
    first = failures.examples[0]
    return f"{failures.total:,} x {printable(failures.kind)}, first {named(first)}: {printable(first.error)}"


def _listed(title: str, lines: list[str], total: int = 0) -> str:
    left_out = [f"and {total - len(lines)} more"] if total > len(lines) else []
    return "\n  ".join([title, *lines, *left_out]) if lines else ""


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
    """A row for each share of the allocation: its name, its seconds, and its part of the whole."""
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
    """The text, indented. A long one is broken between sentences, so that a figure stays with its name."""
    return textwrap.indent(text if len(text) <= _WIDTH else text.replace(". ", ".\n"), indent)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


# The report as one HTML file. It has no scripts and loads nothing.

_FUNCTION_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#8c6d31", "#6b6ecf", "#b5cf6b")
_OTHER, _STARTING, _LOSS = "#64748b", "#c4b5fd", "#d55e00"
_SHARE_COLOURS = ("#009e73", "#a7e3cf", _STARTING, "#56b4e9", "#d4d4d8", "#e69f00", _LOSS)
_TALLEST_LANE, _USUAL_HEIGHT, _LABEL_HEIGHT = 22, 700, 14


def as_page(usage: Usage) -> str:
    functions = function_rows(usage)
    colours = dict(zip((row[0] for row in functions), _FUNCTION_COLOURS, strict=False))
    colours |= {START_UP: _STARTING, LOST: _LOSS}
    span = max(usage.seconds, 1e-3)
    lane_height = max(1, min(_TALLEST_LANE, _USUAL_HEIGHT // max(len(usage.lanes), 1)))
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"duration": duration, "printable": printable}
    environment.filters["across"] = lambda seconds: f"{100 * seconds / span:.3f}%"
    environment.filters["colour"] = lambda name: colours.get(printable(name), _OTHER)
    return environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8")).render(
        usage=usage,
        as_given=as_given,
        headline=headline,
        next_time=next_time,
        summary=summary,
        named=named,
        function_heading=FUNCTION_HEADING,
        functions=functions,
        shares=list(zip(share_rows(usage), _SHARE_COLOURS, strict=True)),
        mistakes=list(mistakes(usage)),
        legend=[*colours, *["other functions"] * (len(functions) > len(_FUNCTION_COLOURS))],
        ticks=_ticks(span),
        thinnest=span / 1500,
        lane_height=lane_height,
        bar_height=lane_height - 2 * (lane_height > 5),
        label_every=math.ceil(_LABEL_HEIGHT / lane_height),
        describe=_describe,
        shade=_shade,
    )


def _describe(bar: Bar) -> str:
    runs = f"{counted(bar.runs, 'run')}, " if bar.runs else ""
    if bar.item is not None:
        runs = f"{bar.runs:,} items, of which the first is {bar.item}, " if bar.runs > 1 else f"item {bar.item}, "
    return printable(f"{bar.name}: {runs}{duration(bar.seconds)}" + (f". {bar.error}" if bar.error else ""))


def _shade(bar: Bar) -> str:
    """The bar's opacity. It is paler where the worker was not in calls all the time."""
    return f"{0.3 + 0.7 * min(1.0, bar.seconds / max(bar.end - bar.start, 1e-9)):.2f}"


def _ticks(span: float) -> list[tuple[float, str]]:
    unit, name = (1, "s") if span < 300 else (60, "min") if span < 5 * 3600 else (3600, "h")
    power = 10 ** math.floor(math.log10(span / unit / 4))
    step = next(factor * power for factor in (5, 2, 1) if 4 * factor * power * unit <= span * 1.001)
    return [(n * step * unit, f"{n * step:g} {name}") for n in range(math.ceil(0.95 * span / unit / step))]

"""The report as one HTML file. It has no scripts and loads nothing."""

import math
from importlib import resources

import jinja2

from workers.observe.amounts import counted, duration, printable
from workers.observe.usage import advice, text
from workers.protocol.usage import LOST, START_UP, Bar, Usage

_FUNCTION_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#8c6d31", "#6b6ecf", "#b5cf6b")
_OTHER, _STARTING, _LOSS = "#64748b", "#c4b5fd", "#d55e00"
_SHARE_COLOURS = ("#009e73", "#a7e3cf", _STARTING, "#56b4e9", "#d4d4d8", "#e69f00", _LOSS)
_TALLEST_LANE, _USUAL_HEIGHT, _LABEL_HEIGHT = 22, 700, 14


def render(usage: Usage) -> str:
    functions = text.function_rows(usage)
    colours = dict(zip((row[0] for row in functions), _FUNCTION_COLOURS, strict=False))
    colours |= {START_UP: _STARTING, LOST: _LOSS}
    span = max(usage.seconds, 1e-3)
    lane_height = max(1, min(_TALLEST_LANE, _USUAL_HEIGHT // max(len(usage.lanes), 1)))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"duration": duration, "printable": printable}
    environment.filters["across"] = lambda seconds: f"{100 * seconds / span:.3f}%"
    environment.filters["colour"] = lambda name: colours.get(printable(name), _OTHER)
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        usage=usage,
        text=text,
        advice=advice,
        functions=functions,
        shares=list(zip(text.share_rows(usage), _SHARE_COLOURS, strict=True)),
        mistakes=list(advice.mistakes(usage)),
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
    return printable(f"{bar.name}: {runs}{duration(bar.seconds)}" + (f". {bar.error}" if bar.error else ""))


def _shade(bar: Bar) -> str:
    """Paler where the worker was not in calls all the time."""
    return f"{0.3 + 0.7 * min(1.0, bar.seconds / max(bar.end - bar.start, 1e-9)):.2f}"


def _ticks(span: float) -> list[tuple[float, str]]:
    unit, name = (1, "s") if span < 300 else (60, "min") if span < 5 * 3600 else (3600, "h")
    power = 10 ** math.floor(math.log10(span / unit / 4))
    step = next(factor * power for factor in (5, 2, 1) if 4 * factor * power * unit <= span * 1.001)
    return [(n * step * unit, f"{n * step:g} {name}") for n in range(math.ceil(0.95 * span / unit / step))]

"""Writing figures into docs/performance.md."""

import math
import os
import platform
import re
import textwrap
from pathlib import Path

import psutil

from benchmarks.processes import ROOT

PAGE = ROOT / "docs" / "performance.md"


def number(value):
    """Three significant digits."""
    if value < 0.01:
        return "0" if value < 0.0005 else f"{value:.3f}"
    digits = 2 - math.floor(math.log10(value))
    return f"{round(value, digits):,.{max(digits, 0)}f}"


def verdict(met):
    return "met" if met else "**missed**"


def table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def machine():
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}),"
        f" {psutil.virtual_memory().total / 2**30:.0f} GiB, Linux, Python {platform.python_version()}"
    )


def write_section(name, text):
    """Replace what stands between `<!-- NAME -->` and `<!-- end of NAME -->`."""
    opening, closing = f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, opened, rest = PAGE.read_text().partition(opening)
    _, closed, after = rest.partition(closing)
    if not (opened and closed):
        raise SystemExit(f"{PAGE} lacks the lines {opening} and {closing}, between which the figures go.")
    PAGE.write_text(f"{before}{opening}\n{text}\n{closing}{after}")
    print(f"\nWrote {PAGE.relative_to(ROOT)}.")

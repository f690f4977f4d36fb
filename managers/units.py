"""Sizes and times as people write them, turned into bytes and seconds at the edge."""

import math
import re
from datetime import timedelta

Duration = str | timedelta

_NUMBER = r"\d{1,15}(?:\.\d{1,15})?"
_SECONDS_IN = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
LONGEST_DEFAULT_WARNING = 120.0


def parse_size(name: str, value: str) -> int:
    """Bytes in `"512M"`, `"1.5 GB"` or `"2GiB"`. Units are powers of 1024, as they are for schedulers."""
    found = re.fullmatch(rf"({_NUMBER}) *(?:([kmgt])(?:i?b)?|b)", str(value).strip().lower())
    if not found:
        raise ValueError(f"{name} needs a number and a unit, such as '500M' or '2G', not {value!r}")
    size = math.ceil(float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " ")))
    if not size:
        raise ValueError(f"{name} must be more than zero, not {value!r}")
    return size


def parse_duration(name: str, value: Duration, *, pair_unit: int = 1, zero: bool = False) -> float:
    """Seconds in `"90s"`, `"1h30m"`, `"01:30:00"`, `"2-12:00:00"` or a timedelta.

    `pair_unit` is the seconds in the last field of `"10:30"`: 1 for most schedulers, 60 for LSF.
    """
    seconds = value.total_seconds() if isinstance(value, timedelta) else _seconds(str(value).strip().lower(), pair_unit)
    if seconds is None:
        raise ValueError(
            f"{name} needs a unit, such as '90s', '30m', '2h' or '01:30:00', or a timedelta, not {value!r}"
        )
    if seconds < 0 or not (seconds or zero):
        raise ValueError(f"{name} must be more than zero, not {value!r}")
    return seconds


def _seconds(text: str, pair_unit: int) -> float | None:
    if found := re.fullmatch(r"(\d{1,9})-(\d{1,9})(?::(\d\d?))?(?::(\d\d?))?", text):
        return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
    if found := re.fullmatch(r"(\d{1,9}):(\d\d?)(?::(\d\d?))?", text):
        pair = int(found[1]) * 60 + int(found[2])
        return pair * pair_unit if found[3] is None else pair * 60 + int(found[3])
    if re.fullmatch(rf"(?:{_NUMBER} *[a-z]+ *)+", text):
        parts = re.findall(rf"({_NUMBER}) *([a-z]+)", text)
        if all(unit in _SECONDS_IN for _, unit in parts):
            return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    return None


def parse_limit(
    time: Duration | None, warn_before: Duration | None, *, pair_unit: int = 1
) -> tuple[float | None, float | None]:
    """The options `time` and `warn_before` in seconds, checked against each other."""
    limit = None if time is None else parse_duration("time", time, pair_unit=pair_unit)
    warning = (
        None if warn_before is None else parse_duration("warn_before", warn_before, pair_unit=pair_unit, zero=True)
    )
    if limit is not None and warning is not None and warning >= limit:
        raise ValueError(f"warn_before ({warn_before}) must be shorter than time ({time}), or no work would be taken")
    return limit, warning


def warning_time(limit: float, warn_before: float | None) -> float:
    """The seconds of warning before the limit: `warn_before`, or else a tenth of the limit, at most two minutes."""
    return min(limit / 10, LONGEST_DEFAULT_WARNING) if warn_before is None else warn_before


def mebibytes(size: int) -> int:
    return math.ceil(size / 2**20)


def clock(seconds: float) -> str:
    """The time as `HH:MM:SS`, rounded up."""
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"

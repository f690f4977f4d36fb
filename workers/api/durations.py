"""Durations as users give them: seconds, text such as `"5m"`, or a timedelta."""

import math
from datetime import timedelta

Duration = float | str | timedelta


def seconds(name: str, value: Duration, *, zero: bool = True) -> float:
    """Raises ValueError unless it is finite, and from zero or above it."""
    if isinstance(value, str | timedelta):
        from managers.units import parse_duration  # a worker fetches it from the driver, if it ever needs it

        return parse_duration(name, value, zero=zero)
    if not hasattr(value, "__float__") or not 0 <= value < math.inf or not (value or zero):
        least = "a number of seconds from 0" if zero else "a positive number of seconds"
        raise ValueError(f"{name} must be {least}, or a time such as '5m', not {value!r}")
    return float(value)


def time_limit(value: Duration | None, *, zero: bool = False) -> float | None:
    """For an argument called `timeout`. None if there is no limit."""
    return None if value is None or value == math.inf else seconds("timeout", value, zero=zero)


def wait_limit(value: Duration | None) -> float | None:
    """As in the standard library, a wait may be given any number: one below zero has already run out."""
    if isinstance(value, str | timedelta):
        return seconds("timeout", value)
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"timeout must be a number of seconds, or a time such as '5m', not {value!r}")
    return value

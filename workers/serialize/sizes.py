"""How large a value is, roughly, without pickling it."""

import itertools
import sys
from typing import Any

_SAMPLED, _DEPTH = 4, 4


def rough_size(value: Any, depth: int = _DEPTH) -> int:
    """A value's rough size in bytes. Of its members or attributes, only the first few are looked at."""
    try:
        if hasattr(type(value), "nbytes"):
            return int(value.nbytes)
        members = value if isinstance(value, list | tuple | set | frozenset | dict) else getattr(value, "__dict__", ())
        # A DataFrame's own __sizeof__ would visit every string in it.
        own = sys.getsizeof(value) if type(value).__module__ == "builtins" else 0
        if type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas"):
            return int(value.memory_usage().sum())
        sample = list(itertools.islice(members.values() if isinstance(members, dict) else members, _SAMPLED * depth))
        return own + sum(rough_size(one, depth - 1) for one in sample) * len(members) // max(len(sample), 1)
    except Exception:  # it is only a guess, and any of this may run the user's code
        return 0

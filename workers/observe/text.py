"""Showing what a job or its user wrote, without letting it control the terminal."""

import re

from workers.observe.amounts import printable


def as_text(text: str) -> str:
    """Like `printable`, but it keeps line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text)

"""A progress bar in a call redraws its line again and again. This tells such states of a line from finished lines."""

_UP = "\x1b[A"
"""After this, a bar below another goes back to that one's line."""


class Redraws:
    """Of one stream of one worker."""

    def __init__(self) -> None:
        self._unfinished = ""
        """The line that is being redrawn, from the start of its latest state."""

    @property
    def bar(self) -> str:
        return _visible(self._unfinished)

    def feed(self, text: str) -> str:
        """What is there to stay. The rest is in `bar`."""
        if not self._unfinished and "\r" not in text:
            return text
        *lines, last = (self._unfinished + text).split("\n")
        kept = [f"{_visible(line)}\n" for line in lines if not line.endswith(_UP)]
        self._unfinished = last[max(last.rstrip("\r").rfind("\r"), 0) :] if "\r" in last else ""
        return "".join(kept) + ("" if self._unfinished else last)


def _visible(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2].replace(_UP, "")

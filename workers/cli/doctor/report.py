"""What the doctor prints: a line for each step, fit to be sent to someone else."""

import contextlib
import io
import os
import re
import shlex
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TextIO

from managers.text import without_credentials
from workers.observe.notices import flush_notices

_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|JWT|_KEY|APIKEY)\w*"
_ASSIGNMENT = re.compile(rf"""\b({_SECRET_NAME}=)("[^"\n]*"|'[^'\n]*'|\S+)""", re.IGNORECASE)
_SHORTEST_SECRET = 4
"""A shorter value, such as `1`, is hidden only after its name. Hiding it everywhere would garble the report."""
_DETAIL_COLUMN = 31


class Failed(Exception):
    """`fix` is used unless the text brings its own."""

    def __init__(self, step: str, text: str, fix: str) -> None:
        before, found, own = text.rpartition("\nLikely fix: ")
        self.step, self.text, self.fix = step, before if found else text, own if found else fix


class Report:
    def __init__(self) -> None:
        self._step_began = time.monotonic()
        self._secrets: dict[str, int] = {}
        """For each pattern to hide, the length of the text that it matches."""
        self.hide({name: value for name, value in os.environ.items() if re.fullmatch(_SECRET_NAME, name, re.I)})

    def hide(self, variables: Mapping[str, str]) -> None:
        """Never print these variables' values, which a job's output or an error may hold."""
        for name, value in variables.items():
            forms = {value, shlex.quote(value), repr(value)[1:-1], *map(str.strip, value.splitlines())}
            for form in filter(None, map(without_credentials, forms)):  # as `_masked` meets them
                is_short = len(form) < _SHORTEST_SECRET
                self._secrets[rf"(?<=\b{re.escape(name)}=)" * is_short + re.escape(form)] = len(form)

    @contextlib.contextmanager
    def masking_notices(self) -> Iterator[None]:
        """Notices go to standard error, and get copied along with the report."""
        with contextlib.redirect_stderr(_MaskedStream(sys.stderr, self._masked)):
            try:
                yield
            finally:
                flush_notices()

    def ok(self, step: str, detail: str) -> None:
        self._step("ok", step, detail)

    def note(self, step: str, detail: str) -> None:
        """Workers work, but the user should know."""
        self._step("note", step, detail)

    def failed(self, failure: Failed) -> None:
        self._step("FAIL", failure.step, failure.text)
        print(f"\nFix: {self._masked(failure.fix)}", flush=True)

    def _masked(self, text: str) -> str:
        text = without_credentials(text)
        if longest_first := sorted(self._secrets, key=self._secrets.__getitem__, reverse=True):
            text = re.sub("|".join(longest_first), "***", text)
        return _ASSIGNMENT.sub(r"\1***", text)

    def _step(self, verdict: str, step: str, detail: str) -> None:
        began, self._step_began = self._step_began, time.monotonic()
        indented = textwrap.indent(self._masked(detail), " " * _DETAIL_COLUMN).lstrip()
        print(f"{verdict:<5}{step:<15}{self._step_began - began:>7.2f} s  {indented}", flush=True)


class _MaskedStream(io.StringIO):
    def __init__(self, stream: TextIO, mask: Callable[[str], str]) -> None:
        super().__init__()
        self._stream, self._mask = stream, mask

    def write(self, text: str) -> int:
        print(self._mask(text), end="", file=self._stream, flush=True)
        return len(text)

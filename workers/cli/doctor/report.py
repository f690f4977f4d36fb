"""What the doctor prints: a line for each step, fit to be sent to someone else."""

import os
import re
import textwrap
import time
from collections.abc import Mapping

_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|JWT|_KEY|APIKEY)\w*"
_ASSIGNMENT = re.compile(rf"""\b({_SECRET_NAME}=)("[^"\n]*"|'[^'\n]*'|\S+)""", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)[^\s/@]+(?=@)")
_SHORTEST_SECRET = 6
"""Hiding a value such as `1` would only garble the report."""
_DETAIL_COLUMN = 31


class Failed(Exception):
    """`fix` is used unless the text brings its own."""

    def __init__(self, step: str, text: str, fix: str) -> None:
        before, found, own = text.rpartition("\nLikely fix: ")
        self.step, self.text, self.fix = step, before if found else text, own if found else fix


class Report:
    def __init__(self) -> None:
        self._step_began = time.monotonic()
        self._secrets: set[str] = set()
        self.hide(os.environ)

    def hide(self, variables: Mapping[str, str]) -> None:
        """A job's output may show its environment, so values whose names suggest a secret are never printed."""
        for name, value in variables.items():
            if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) and len(value) >= _SHORTEST_SECRET:
                self._secrets.add(value)

    def ok(self, step: str, detail: str) -> None:
        self._step("ok", step, detail)

    def note(self, step: str, detail: str) -> None:
        """Workers work, but the user should know."""
        self._step("note", step, detail)

    def failed(self, failure: Failed) -> None:
        self._step("FAIL", failure.step, failure.text)
        self.say(f"\nFix: {failure.fix}")

    def say(self, text: str) -> None:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        print(_PASSWORD_IN_URL.sub(r"\1***", _ASSIGNMENT.sub(r"\1***", text)), flush=True)

    def _step(self, verdict: str, step: str, detail: str) -> None:
        began, self._step_began = self._step_began, time.monotonic()
        indented = textwrap.indent(detail, " " * _DETAIL_COLUMN).lstrip()
        self.say(f"{verdict:<5}{step:<15}{self._step_began - began:>7.2f} s  {indented}")

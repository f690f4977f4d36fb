"""Standard output and error in a process that runs one call after another."""

import contextlib
import os
import sys
from typing import TextIO

_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class Outputs:
    def __init__(self, *, anew: bool) -> None:
        self.spare = {name: os.dup(descriptor) for name, descriptor in _DESCRIPTORS.items()}
        """Copies of the descriptors, which no call closes or redirects."""
        self._streams = {name: self._open(name) if anew else getattr(sys, name) for name in _DESCRIPTORS}

    def flush(self) -> None:
        """After each call. If it has closed one, as `with sys.stdout:` does, later calls can still print."""
        try:
            if sys.stdout is self._streams["stdout"] and sys.stderr is self._streams["stderr"]:
                sys.stdout.flush()
                sys.stderr.flush()
                return
        except (OSError, ValueError):
            pass
        for name, own in self._streams.items():
            with contextlib.suppress(OSError, ValueError):
                own.flush()
            try:
                getattr(sys, name).flush()
            except (OSError, ValueError):
                os.dup2(self.spare[name], _DESCRIPTORS[name])
                self._streams[name] = self._open(name)
            except Exception:  # the call has put something of its own there
                pass

    @staticmethod
    def _open(name: str) -> TextIO:
        stream = open(_DESCRIPTORS[name], "w", 1, "utf-8", "backslashreplace", newline="\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        return stream

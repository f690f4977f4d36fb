"""Reading a site's small text files, here or behind SSH."""

import os
import posixpath
import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Protocol

from managers.script import quote_path
from managers.shell import Shell
from managers.text import decode

LARGEST_FILE = 256 << 10


class Folder(Protocol):
    def label(self, name: str) -> str:
        """The file's full name, for messages."""

    def names(self, subfolder: str = "") -> list[str]: ...

    def read(self, name: str) -> str | None:
        """The file's text, with plain line ends. None if there is no such file; ValueError if it cannot be used."""


@dataclass(frozen=True)
class LocalFolder:
    path: str

    def label(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.path, os.path.expanduser(name)))

    def names(self, subfolder: str = "") -> list[str]:
        try:
            return os.listdir(self.label(subfolder))
        except OSError:
            return []

    def read(self, name: str) -> str | None:
        path = self.label(name)
        if not os.path.isfile(path):
            return None
        try:
            with open(path, "rb") as file:
                data = file.read(LARGEST_FILE + 1)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        return _clean(path, decode(data), len(data))


@dataclass(frozen=True)
class RemoteFolder:
    shell: Shell
    path: str

    def label(self, name: str) -> str:
        return f"{self.shell.host}:{posixpath.join(self.path, name)}"

    def names(self, subfolder: str = "") -> list[str]:
        return self.shell.run(["sh", "-c", f"ls -A -- {self._word(subfolder)}"]).stdout.splitlines()

    def read(self, name: str) -> str | None:
        word = self._word(name)
        done = self.shell.run(["sh", "-c", f"[ -f {word} ] || exit 9; head -c {LARGEST_FILE + 1} -- {word}"])
        if done.code not in (0, 9):
            raise ValueError(f"{self.label(name)} cannot be read: {done.stderr.strip()}")
        return None if done.code else _clean(self.label(name), done.stdout, len(done.stdout.encode(errors="replace")))

    def _word(self, name: str) -> str:
        return quote_path(posixpath.join(self.path, name))


def near_file(folder: Folder, name: str) -> str:
    """A sentence that suggests another file for a missing one, if there is a likely one."""
    subfolder, file = posixpath.split(name)
    near = get_close_matches(file, folder.names(subfolder), n=1, cutoff=0.75)
    return f" Did you mean {posixpath.join(subfolder, near[0])!r}?" if near else ""


def _clean(label: str, text: str, size: int) -> str:
    if size > LARGEST_FILE:
        raise ValueError(f"{label} is larger than {LARGEST_FILE >> 10} KiB, the limit for queue files and templates.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    for number, line in enumerate(text.split("\n"), 1):
        # In a comment, a letter of some older encoding does no harm.
        if "\0" in line or "\ufffd" in ("" if line.lstrip().startswith("# ") else line.partition(" # ")[0]):
            raise ValueError(f"{label}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
    # Text from a web page brings no-break spaces, which look like spaces but separate nothing.
    return re.sub(r"""("[^"\n]*"|'[^'\n]*')|\xa0""", lambda found: found[1] or " ", text)

"""A named cluster's folder: which coordinator serves it, and ending it. docs/api.md gives the format.

This file's text is also run behind SSH, by whichever Python is there. So it needs only the standard library of 3.6.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    Fields = dict[str, Any]

FORMAT = 1
STARTING, SERVING, ENDING, ENDED = "starting", "serving", "ending", "ended"
PULSE_SECONDS = 1.0
GUARDS, ROSTER, STOP, LOG = "guards", "roster", "stop", "log"
MAPS_FILE = "maps.json"
_CLAIM_SIZE = 8192
"""The size of a claim's file. A claim is padded to this and rewritten in place, which works on a full disk too."""
_PULSE_WAIT = 5.0
_CLOCKS_DIFFER_BY = 600.0
_CLOSING_WAIT = 5.0
_STOP_WAIT = 120.0
_GUARD_PAUSES, _GUARD_SECONDS = (0, 1, 3), 30
_GUARD_KEPT = 24 * 3600


class FolderError(Exception):
    """A cluster's folder cannot be used as asked. The text is for the user."""


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A cluster's name is text, not {name!r}.")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError(
            f"{name[:70]!r} cannot name a cluster. Use up to 64 letters, digits, _ . or -, a letter or digit first."
        )
    return name


def path_of(name: str, make: bool = False) -> str:
    """The path of a cluster's folder. Raises FolderError if anyone else could read or change what is there."""
    path = os.path.join(_root(), checked_name(name))
    for folder in (_root(), path):
        try:
            if make:
                os.makedirs(folder, 0o700, exist_ok=True)
            status = os.stat(folder)
        except OSError as error:
            if not make and isinstance(error, FileNotFoundError):
                break
            raise FolderError(f"{folder} cannot be used: {error.strerror}. XDG_STATE_HOME chooses the place.") from None
        if status.st_uid != _user():
            raise FolderError(f"{folder} belongs to another user. Only its owner can use a cluster.")
        if status.st_mode & 0o077:
            raise FolderError(f"{folder} is open to other users, who could run code as you. Use chmod 700 on it.")
    return path


def peek(folder: str) -> "Fields | None":
    """The newest claim. Empty if there is none that can be read, and None if there is no such folder."""
    try:
        return _read_claim(folder)
    except (OSError, FolderError):
        return {}


def look(name: str) -> "Fields":
    """The cluster's claim, with `is_here`, and with `is_alive`, which is None if only watching its pulse can tell."""
    folder = path_of(name)
    claim: Fields = dict(_read_claim(folder) or {}, name=name, folder=folder)
    if claim.get("format", FORMAT) > FORMAT:
        raise FolderError(
            f"{folder} is in version {claim['format']} of the format, and this release of hpc-workers reads version"
            f" {FORMAT}. Upgrade hpc-workers."
        )
    claim["is_here"] = claim.get("host") == socket.gethostname()
    if claim.get("state", ENDED) == ENDED:
        claim["is_alive"] = False
    elif claim["is_here"] and claim["is_locked"]:
        claim["is_alive"] = _is_locked(_claim_path(folder, claim["generation"]))
    else:
        claim["is_alive"] = None if time.time() - claim["pulse"] < _CLOCKS_DIFFER_BY else False
    return claim


def examine(name: str) -> "Fields":
    """Like `look`, and waits for a pulse if it must."""
    first = claim = look(name)
    deadline = time.monotonic() + _PULSE_WAIT
    while claim["is_alive"] is None:
        if claim["pulse"] != first["pulse"] or time.monotonic() > deadline:
            return dict(claim, is_alive=claim["pulse"] != first["pulse"])
        time.sleep(0.1)
        claim = look(name)
    return claim


def listing() -> "list[Fields]":
    """All of the user's clusters, without their secrets."""
    from concurrent.futures import ThreadPoolExecutor

    def describe(name: str) -> "Fields":
        try:
            found = dict(examine(name), secret="")
        except (FolderError, ValueError) as error:
            return {"name": name, "error": str(error)}
        with contextlib.suppress(OSError, ValueError), open(os.path.join(found["folder"], MAPS_FILE)) as file:
            found["maps"] = json.load(file)
        return found

    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(describe, sorted(os.listdir(_root())) if os.path.isdir(_root()) else []))


def stop(name: str, remove: bool = False) -> "list[str]":
    """End a cluster, whether or not its coordinator lives. Returns what could not be cleaned up."""
    claim, failures = examine(name), []
    folder, deadline = claim["folder"], time.monotonic() + _STOP_WAIT
    if not os.path.isdir(folder):
        raise FolderError(f"There is no cluster {name!r} on {socket.gethostname()}.")
    if claim.get("state", ENDED) == ENDED:
        failures = run_guards(guards_in(folder))
    while claim.get("state", ENDED) != ENDED:
        if not claim["is_alive"]:
            fields = {"state": ENDING, "maps": claim.get("maps", [])}
            try:
                own = Claim.take(folder, claim["generation"], fields)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                with contextlib.suppress(OSError):
                    _ask_to_stop(folder, claim["generation"])  # in case it was only suspended
                own = Claim.reuse(folder, claim["generation"], fields)
            if own is not None:
                failures = own.end()
                own.close()
        elif time.monotonic() > deadline:
            raise FolderError(f"Its coordinator, process {claim['pid']} on {claim['host']}, does not end. Kill it.")
        else:
            _ask_to_stop(folder, claim["generation"])
            time.sleep(0.1)
        claim = examine(name)
    if remove and not failures:
        _remove_folder(folder)
    return failures


def _remove_folder(folder: str) -> None:
    """Remove the folder, waiting a while for files that are still open.

    NFS keeps those as `.nfs...`, and the coordinator's are open until it has quite gone.
    """
    deadline = time.monotonic() + _CLOSING_WAIT
    while True:
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        if any(not name.startswith(".nfs") for _, _, names in os.walk(folder) for name in names):
            return shutil.rmtree(folder)  # which says why not
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)


def _ask_to_stop(folder: str, generation: int) -> None:
    request = os.path.join(folder, f"{STOP}.{generation}")
    try:
        open(request, "ab").close()
    except OSError:  # a disk or a quota that has no room for another file still lets one be renamed
        os.rename(os.path.join(folder, LOG), request)


def run_guards(paths: "Iterable[str]") -> "list[str]":
    """Run the commands that cancel what a coordinator launched. Returns those that failed, which are kept for a day."""
    left = {}
    for path in paths:
        try:
            with open(path) as file:
                left[path] = json.load(file)
        except (FileNotFoundError, ValueError):  # it was called off meanwhile, or never wholly written
            _remove(path)
    for pause in _GUARD_PAUSES:
        time.sleep(pause if left else 0)
        for path in [path for path, guard in left.items() if _succeeds(guard)]:
            del left[path]
            _remove(path)
    for path in left:  # some schedulers call it an error when the job has gone already
        with contextlib.suppress(OSError):
            if time.time() > left[path].setdefault("failed_at", time.time()) + _GUARD_KEPT:
                os.unlink(path)
            else:
                with open(path, "r+") as file:
                    file.write(json.dumps(left[path]))
    return [" ".join(guard["argv"]) for guard in left.values()]


def guards_in(folder: str) -> "list[str]":
    place = os.path.join(folder, GUARDS)
    return [os.path.join(place, name) for name in sorted(os.listdir(place))] if os.path.isdir(place) else []


class Claim:
    """One coordinator's right to serve. It has it until there is a claim of a higher generation."""

    def __init__(self, folder: str, generation: int, descriptor: int, fields: "Fields") -> None:
        own = {"format": FORMAT, "host": socket.gethostname(), "pid": os.getpid(), "is_locked": _lock(descriptor, True)}
        self.folder, self.generation = folder, generation
        self.fields: Fields = dict(fields, **own)
        self._descriptor, self._writing = descriptor, threading.Lock()

    @classmethod
    def take(cls, folder: str, former: int, fields: "Fields") -> "Claim | None":
        """Claim the generation after `former`. None if another process has done so first. Raises OSError."""
        draft = os.path.join(folder, f".claim-{os.urandom(8).hex()}")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        claim = cls(folder, former + 1, descriptor, fields)
        is_taken = False
        try:
            claim.update()
            os.link(draft, _claim_path(folder, claim.generation))
            is_taken = not claim.is_superseded()  # its number may be free only because a later one has tidied up
        except FileExistsError:
            pass
        finally:
            if not is_taken:
                os.close(descriptor)
            os.unlink(draft)
        if not is_taken:
            return None
        for name in os.listdir(folder):
            earlier = re.fullmatch(rf"(?:coordinator|{STOP})\.([0-9]+)", name)
            if earlier and int(earlier.group(1)) <= former:
                os.unlink(os.path.join(folder, name))
        return claim

    @classmethod
    def reuse(cls, folder: str, generation: int, fields: "Fields") -> "Claim":
        """Write over the claim of a coordinator that has died, which takes no room. Raises OSError."""
        return cls(folder, generation, os.open(_claim_path(folder, generation), os.O_RDWR), fields)

    def update(self, **fields: "Any") -> None:
        """Write these fields into the claim, and renew its pulse. Raises OSError."""
        with self._writing:
            self.fields.update(fields, pulse=time.time())
            data = json.dumps(self.fields).encode().ljust(_CLAIM_SIZE - 1) + b"\n"
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            while data:
                data = data[os.write(self._descriptor, data) :]
            os.fsync(self._descriptor)  # for other hosts to see

    def is_superseded(self) -> bool:
        """Whether there is a claim of a higher generation. Raises OSError, as when the folder has been removed."""
        return _newest(self.folder) > self.generation

    def is_asked_to_stop(self) -> bool:
        return os.path.exists(os.path.join(self.folder, f"{STOP}.{self.generation}"))

    def end(self) -> "list[str]":
        """Cancel whatever is left, and tell workers that no successor will come. Returns the guards that failed."""
        failures = run_guards(guards_in(self.folder))
        self.update(state=ENDED)
        return failures

    def close(self) -> None:
        os.close(self._descriptor)


def answer(verb: str, arguments: str) -> None:
    """Call one of the functions above with arguments in JSON, and print a line of JSON. This is run behind SSH."""
    try:
        print(json.dumps({"value": globals()[verb](*json.loads(arguments))}))
    except (FolderError, OSError) as error:
        print(json.dumps({"error": str(error)}))


def _root() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.join(os.path.expanduser("~"), ".local", "state")
    return os.path.join(state, "hpc-workers", "clusters")


def _claim_path(folder: str, generation: int) -> str:
    return os.path.join(folder, f"coordinator.{generation}")


def _read_claim(folder: str) -> "Fields | None":
    """The newest claim, with its generation. A live coordinator must never be taken for none, so in doubt it raises."""
    for attempts_left in reversed(range(5)):  # it may be in the middle of being written, or replaced
        try:
            generation = _newest(folder)
            if not generation:
                return {}
            with open(_claim_path(folder, generation), "rb") as file:
                return dict(json.loads(file.read().decode()), generation=generation)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.isdir(folder):
                return None
            if not attempts_left:
                raise
        except (ValueError, TypeError):
            pass
        time.sleep(0.01)
    if _is_locked(_claim_path(folder, generation)):
        raise FolderError(f"{_claim_path(folder, generation)} is damaged, and its coordinator may still run.")
    return {"generation": generation}


def _newest(folder: str) -> int:
    return max(map(int, re.findall(r"^coordinator\.([0-9]+)$", "\n".join(os.listdir(folder)), re.MULTILINE)), default=0)


def _succeeds(guard: "Fields") -> bool:
    folder, nothing = guard["cwd"] if os.path.isdir(guard["cwd"] or "") else None, subprocess.DEVNULL
    try:
        options = {"stdin": nothing, "stdout": nothing, "stderr": nothing, "env": guard["env"], "cwd": folder}
        return not subprocess.call(guard["argv"], timeout=_GUARD_SECONDS, **options)
    except (OSError, subprocess.TimeoutExpired):
        return False


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _user() -> int:
    assert sys.platform != "win32"
    return os.geteuid()


def _lock(descriptor: int, alone: bool) -> bool:
    """Lock the file without waiting. False if another process is in the way, or the file system has no locks."""
    assert sys.platform != "win32"
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return not _lock(file.fileno(), False)
    except FileNotFoundError:
        return False

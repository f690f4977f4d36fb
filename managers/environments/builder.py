"""Builds one environment with uv. This file's text is run on the far side, by any Python from 3.6.

An environment is made in a draft folder, and appears when a link to that is made. So nobody sees half of one, even
where the file system has no locks.
"""

import configparser
import contextlib
import glob
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile

PROGRESS, PROBLEM = "workers-progress: ", "workers-problem: "
LEFT_OUT = "left-out.txt"
"""In an environment: the driver's packages that it lacks, and why."""

_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_UV_FILES = ("/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml", "~/.config/uv/uv.toml")
_UV_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS", "UV_CONFIG_FILE")
_PIP_LISTS = ("index-url", "extra-index-url", "find-links", "trusted-host")
_WORTH_SHOWING = re.compile(r"\s*(Downloading|Building|Installed \d\d) ")
_THE_PACKAGES_FAULT = re.compile(r"No solution found|Failed to build|Git operation failed|can't be installed")
_NETWORK_TROUBLE = re.compile(r"Failed to fetch:|error sending request|could not be queried")


class Problem(Exception):
    """The text is for the user."""


def say(text: str) -> None:
    print(PROGRESS + text, flush=True)


def run(argv: "list[str]", folder: str) -> None:
    lines = []
    with subprocess.Popen(
        argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as child:
        for raw in child.stdout or ():
            lines.append(raw.decode(errors="replace"))
            if _WORTH_SHOWING.match(lines[-1]):
                say(lines[-1].strip())
    if child.returncode:
        raise Problem("".join(line for line in lines if not line.startswith("Using ")).strip()[-4000:])


def index_flags() -> "list[str]":
    """uv reads its own settings, but most sites have only pip's."""
    if any(map(os.environ.get, _UV_INDEX_VARIABLES)) or any(map(_names_an_index, _UV_FILES)):
        return []
    pip = configparser.RawConfigParser(strict=False)
    own_file = os.environ.get("PIP_CONFIG_FILE", "")
    if own_file != os.devnull:
        pip.read([*map(os.path.expanduser, _PIP_FILES), own_file], encoding="utf-8-sig")
    settings = {}
    for section in filter(pip.has_section, ("global", "install")):
        settings.update({name.replace("_", "-"): value for name, value in pip.items(section)})
    for name, value in os.environ.items():
        if name.startswith("PIP_"):
            settings[name[4:].lower().replace("_", "-")] = value
    for name, variable in (("cert", "SSL_CERT_FILE"), ("proxy", "HTTPS_PROXY"), ("proxy", "HTTP_PROXY")):
        if settings.get(name):
            os.environ.setdefault(variable, settings[name])
    # In variables, since an index's address may hold a password.
    for name in _PIP_LISTS:
        values = [one for one in settings.get(name, "").split() if name != "find-links" or _is_there(one)]
        if values:
            variable = "UV_INSECURE_HOST" if name == "trusted-host" else "UV_" + name.upper().replace("-", "_")
            os.environ.setdefault(variable, ("," if name == "find-links" else " ").join(values))
    if settings.get("extra-index-url"):
        os.environ.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # as pip, for which these were written
    return ["--no-index"] if settings.get("no-index", "").lower() in ("1", "true", "yes", "on") else []


def _names_an_index(path: str) -> bool:
    with contextlib.suppress(OSError), open(os.path.expanduser(path), "rb") as file:
        return bool(re.search(rb"(?m)^[^#\n]*(index|find-links)", file.read()))
    return False


def _is_there(place: str) -> bool:
    """pip passes over a folder that is missing, and uv would stop."""
    return "://" in place or os.path.exists(place)


def find_uv(cache: str, draft: str) -> str:
    own = os.path.join(cache, "uv-" + platform.machine())
    folders = [os.environ.get("PATH", ""), os.path.dirname(sys.executable), os.path.expanduser("~/.local/bin")]
    found = shutil.which("uv", path=os.pathsep.join(folders)) or shutil.which(own)
    if found:
        return found
    say("fetching uv with pip")
    try:
        os.replace(_download_uv(os.path.join(draft, "uv")), own)
    except Problem as problem:
        raise Problem(
            f"There is no uv, and pip could not fetch it. Put uv on PATH or in ~/.local/bin.\n{problem}"
        ) from None
    return own


def _download_uv(folder: str) -> str:
    os.mkdir(folder)
    python = sys.executable
    try:
        run([python, "-m", "pip", "--version"], folder)
    except Problem:
        run([python, "-m", "venv", "with-pip"], folder)
        python = os.path.join(folder, "with-pip", "bin", "python")
    # uv is no Python program, so it does not matter that this Python or its pip is too old for the wheel.
    machine = platform.machine()
    pretend = ["--python-version=38", f"--platform=manylinux2014_{machine}"] if sys.hexversion < 0x3080000 else []
    run([python, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *pretend, "uv"], folder)
    with zipfile.ZipFile(glob.glob(os.path.join(glob.escape(folder), "uv-*.whl"))[0]) as wheel:
        program = wheel.extract(next(name for name in wheel.namelist() if name.endswith("/scripts/uv")), folder)
    os.chmod(program, 0o700)
    return program


class Draft:
    def __init__(self, folder: str, uv: str, start_in: str) -> None:
        self.folder, self._uv, self._flags = folder, uv, index_flags()
        self._start_in = start_in if os.path.isdir(start_in) else folder
        self.environment = os.path.join(folder, "environment")

    def write(self, name: str, text: str) -> str:
        with open(os.path.join(self.folder, name), "w", encoding="utf-8") as file:
            file.write(text + "\n")
        return os.path.join(self.folder, name)

    def create(self, version: str, base: str) -> None:
        # uv's own search passes over virtual environments, and `setup` may have activated one.
        own = sys.executable if "{}.{}".format(*sys.version_info) == version else version
        try:
            run([self._uv, "venv", "--no-project", "--python", base or own, self.environment], self.folder)
        except Problem as problem:
            fix = f"Load a Python {version} with setup=, or name one with python=."
            raise Problem(f"uv neither found nor could download Python {base or version}. {fix}\n{problem}") from None
        check = f"import sys; '%d.%d' % sys.version_info[:2] == {version!r} or sys.exit(1)"
        if subprocess.call([os.path.join(self.environment, "bin", "python"), "-c", check]):
            raise Problem(f"{base} is not a Python {version}, as the driver's is. Leave python= out, and uv gets one.")

    def install(self, *arguments: str) -> None:
        run([self._uv, "pip", "install", "--python", self.environment, *self._flags, *arguments], self._start_in)

    def install_requirements(self) -> None:
        constraints = os.path.join(self.folder, "constraints.txt")
        given = ["-c", constraints] if os.path.exists(constraints) else []
        self.install("-r", os.path.join(self.folder, "requirements.txt"), *given)

    def install_lock(self) -> None:
        """From the site's index if that has the very files, which the hashes tell; else from where the lock says."""
        export = [self._uv, "export", "--frozen", "--no-emit-local", "--quiet", "--python", self.environment]
        run([*export, "-o", "requirements.txt"], self.folder)
        try:
            self.install("--no-deps", "-r", "requirements.txt")
        except Problem as first:
            os.environ["UV_PROJECT_ENVIRONMENT"] = self.environment
            try:
                run([self._uv, "sync", "--frozen", "--no-install-local", "--python", self.environment], self.folder)
            except Problem as second:
                raise Problem(f"{first}\nFrom the addresses in uv.lock:\n{second}") from None

    def install_same(self, pins: "list[str]") -> None:
        """A laptop has packages that no cluster can have, and versions that contradict each other."""
        failures = self._install_each(pins)
        kept = [pin for pin in pins if pin not in failures]
        left_out = [f"{pin.split(' ;')[0]}: {reason}" for pin, reason in failures.items()]
        if failures and not glob.glob(os.path.join(glob.escape(self.environment), "lib/*/site-packages/*.dist-info")):
            raise Problem("No package could be installed.\n" + "\n".join(left_out[:5]))
        # Only now what they need on this platform alone, such as torch's CUDA libraries.
        barred = [re.split(r"[ =]", pin)[0] + " ; sys_platform == 'never'" for pin in failures]
        overrides = self.write("overrides.txt", "\n".join(kept + barred))
        try:
            self.install("-r", self.write("some.txt", "\n".join(kept)), "--overrides", overrides)
        except Problem as problem:
            left_out.append(f"what the others need on this platform: {_reason(problem)}")
        if left_out:
            self.write(os.path.join("environment", LEFT_OUT), "\n".join("  " + line for line in left_out))

    def _install_each(self, pins: "list[str]") -> "dict[str, str]":
        """Returns those that failed, each with the reason."""
        try:
            self.install("--no-deps", "-r", self.write("some.txt", "\n".join(pins)))
            return {}
        except Problem as problem:
            reason = _reason(problem)
        if len(pins) == 1:
            return {pins[0]: reason}
        half = len(pins) // 2
        return {**self._install_each(pins[:half]), **self._install_each(pins[half:])}


def _reason(problem: Problem) -> str:
    """In one line. Trouble that may pass is raised, so that no environment is kept with a gap for it."""
    if _NETWORK_TROUBLE.search(str(problem)) or not _THE_PACKAGES_FAULT.search(str(problem)):
        raise problem
    text = " ".join(re.sub(r"[^\x20-\x7e]", " ", str(problem)).split())
    return re.sub(r"^.*?when resolving dependencies:? (cause: )?|,? we can conclude[^.]*", "", text)[:400]


def take_turn(place: str) -> bool:
    """Waits for any other builder. The lock ends with this process. False where the file system has no locks."""
    assert sys.platform != "win32"
    import fcntl

    lock = os.open(place + ".lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another process that builds the same environment")
            fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def build(place: str, kind: str, python: str, files: "dict[str, str]", folder: str) -> None:
    began, cache = time.monotonic(), os.path.dirname(place)
    os.makedirs(os.path.dirname(cache), 0o700, exist_ok=True)
    os.makedirs(cache, 0o700, exist_ok=True)
    is_alone = take_turn(place)
    if os.path.exists(os.path.join(place, "bin", "python")):
        return
    with contextlib.suppress(FileNotFoundError):  # its folder or its interpreter has gone
        os.unlink(place)
    # Locks may hold on one login node only, so a young draft may be another's.
    for stale in glob.glob(glob.escape(place) + ".draft*") if is_alone else ():
        if (
            os.path.exists(os.path.join(stale, "host-" + platform.node()))
            or os.path.getmtime(stale) < time.time() - 86400
        ):
            shutil.rmtree(stale, ignore_errors=True)
    say(f"building an environment for Python {python}, which later runs will reuse")
    made = tempfile.mkdtemp(prefix=os.path.basename(place) + ".draft", dir=cache)
    try:
        open(os.path.join(made, "host-" + platform.node()), "w").close()
        draft = Draft(made, find_uv(cache, made), folder)
        for name, text in files.items():
            draft.write(name, text)
        draft.create(python, sys.argv[1])
        if kind == "same":
            draft.install_same(files["requirements.txt"].splitlines())
        elif kind == "lock":
            draft.install_lock()
        else:
            draft.install_requirements()
        with contextlib.suppress(FileExistsError):
            os.symlink(os.path.relpath(draft.environment, cache), place)
    finally:
        if os.path.dirname(os.path.realpath(place)) != os.path.realpath(made):
            shutil.rmtree(made, ignore_errors=True)
    say(f"ready after {time.monotonic() - began:.0f} s, in {place}")


def end_with_parent(parent: int) -> None:
    assert sys.platform != "win32"
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGTERM)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the draft is removed
    threading.Thread(target=end_with_parent, args=(os.getppid(),), daemon=True).start()
    os.environ.update(NO_COLOR="1", UV_NO_WRAP="1")
    try:
        build(**json.loads(sys.stdin.readline()))
    except (Problem, OSError, configparser.Error) as problem:
        sys.stdout.buffer.write(f"{PROBLEM}{problem}\n".encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    main()

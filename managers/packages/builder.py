"""Builds one environment with uv. This file's text is run on the far side, by any Python from 3.6.

An environment is made in a draft folder, and appears when a link to that is made. So nobody sees half of one, even
where the file system has no locks.
"""

import base64
import configparser
import contextlib
import csv
import email
import glob
import hashlib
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
from typing import Any
from urllib.parse import quote

PROGRESS, PROBLEM = "workers-progress: ", "workers-problem: "
NEEDS = "workers-needs: "
"""The mark before the names of what the driver must send before the build is tried again."""
INSTALLED, ARCHIVES, LOCAL = "installed.json", "archives.json", "local.json"
"""The task's files for what `describe` says of the driver's packages, for its wheels, and for a lock's local parts."""
LEFT_OUT = "left-out.txt"
"""The file in an environment that lists the driver's packages that it lacks, and why."""

_SITES = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
_USERS = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
# In pip's order. It cannot be asked, since a Python that uv made has none.
_PIP_FILES = (
    *(site + "/pip/pip.conf" for site in _SITES),
    *("/etc/pip.conf", "~/.pip/pip.conf", _USERS + "/pip/pip.conf", sys.prefix + "/pip.conf"),
)
_UV_FILES = ("/etc/uv/uv.toml", *(folder + "/uv/uv.toml" for folder in (*_SITES, _USERS)))
_OLDEST_UV = (0, 9)
_UV_THREADS = ("UV_CONCURRENT_INSTALLS", "UV_CONCURRENT_BUILDS", "RAYON_NUM_THREADS", "TOKIO_WORKER_THREADS")
_UV_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS", "UV_CONFIG_FILE")
_PIP_LISTS = ("index-url", "extra-index-url", "find-links", "trusted-host")
_WORTH_SHOWING = re.compile(r"\s*(Downloading|Building|Installed \d\d) ")
_THE_PACKAGES_FAULT = re.compile(
    r"No solution found|Failed to build|Git operation failed|can't be installed|is incompatible with"
)
_NETWORK_TROUBLE = re.compile(r"Failed to fetch:|error sending request|could not be queried")


class Problem(Exception):
    """A failure of the build. The text is for the user."""


class OwnPackagesNeeded(Exception):
    """The build needs the user's own packages, which only the driver has. The arguments name them."""


class InstalledPackage:
    """The part of `importlib.metadata.Distribution` that `describe` uses. Python 3.6 lacks that module."""

    def __init__(self, info: str) -> None:
        self._info = info

    def read_text(self, name: str) -> str:
        with open(os.path.join(self._info, name), encoding="utf-8", errors="replace") as file:
            return file.read()

    def locate_file(self, path: str) -> str:
        return os.path.join(os.path.dirname(self._info), path)


def describe(package: Any) -> "dict[str, Any]":
    """What tells an installed package from another of its name. It has no digest if its installer listed no files."""
    metadata = email.message_from_string(package.read_text("METADATA") or package.read_text("PKG-INFO") or "")
    tags = sorted(re.findall(r"(?m)^Tag: *(\S+)", package.read_text("WHEEL") or ""))
    hashes = {}
    for row in csv.reader((package.read_text("RECORD") or "").splitlines() if tags else ()):
        if len(row) > 1 and not re.search(r"^\.\./|^[^/]*\.dist-info/|\.pyc$", row[0]):
            with contextlib.suppress(OSError):
                hashes[row[0]] = row[1] or _as_in_record(file_digest(str(package.locate_file(row[0]))))
    python = {path: value for path, value in hashes.items() if path.endswith(".py")}
    return {
        "name": normalized(metadata["Name"] or ""),
        "version": metadata["Version"],
        "summary": str(metadata["Summary"] or "").replace("UNKNOWN", ""),
        "tags": tags,
        "machine": "" if all(tag.endswith("-any") for tag in tags) else this_machine(),
        "digest": _digest_of(hashes) if tags and package.read_text("RECORD") else "",
        "python_digest": _digest_of(python) if python else "",
    }


def is_same_package(ours: "dict[str, Any]", theirs: "dict[str, Any]") -> bool:
    """Whether an index's package is the driver's, or its build for another platform. No installer notes the index."""
    if not ours["digest"]:
        return bool(ours["summary"] == theirs["summary"])
    is_pure = not ours["machine"] and not theirs["machine"]
    if is_pure or all(ours[key] == theirs[key] for key in ("tags", "version")):
        return bool(ours["digest"] == theirs["digest"])
    return any(ours[key] and ours[key] == theirs[key] for key in ("python_digest", "summary"))


def this_machine() -> str:
    return f"{sys.platform} on {platform.machine()}"


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def _as_in_record(digest: str) -> str:
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")


def _digest_of(hashes: "dict[str, str]") -> str:
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:32]


def _name_in(requirement: str) -> str:
    """The name of the package in a requirement, or in the path of a wheel or an sdist as uv exports it."""
    word = re.split(r" ;| @|==| --hash", requirement)[0].strip()
    return normalized(re.split(r"-\d", os.path.basename(word))[0] if "/" in word else word)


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
    """Put pip's index settings into uv's variables, and return the flags for the rest.

    Most sites have only pip's settings. Where uv has its own, nothing is done.
    """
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


def suit_uv_to_a_cluster() -> None:
    for name in _UV_THREADS:  # a login node has many cores, and allows few threads
        os.environ.setdefault(name, "4")
    with contextlib.suppress(ImportError):
        import ssl

        authorities = ssl.get_default_verify_paths().cafile  # uv knows only its own, and so not a site's
        if authorities:
            os.environ.setdefault("SSL_CERT_FILE", authorities)


def _names_an_index(path: str) -> bool:
    with contextlib.suppress(OSError), open(os.path.expanduser(path), "rb") as file:
        return bool(re.search(rb"(?m)^[^#\n]*(index|find-links)", file.read()))
    return False


def _is_there(place: str) -> bool:
    """Whether a find-links entry is a URL or exists. pip passes over a folder that is missing, and uv would stop."""
    return "://" in place or os.path.exists(place)


def find_uv(cache: str, draft: str) -> str:
    own = os.path.join(cache, "uv-" + platform.machine())
    folders = [os.environ.get("PATH", ""), os.path.dirname(sys.executable), os.path.expanduser("~/.local/bin")]
    for found in (shutil.which("uv", path=os.pathsep.join(folders)), shutil.which(own)):
        if found and _version_of(found) >= _OLDEST_UV:
            return found
    say("fetching uv with pip")
    try:
        os.replace(_download_uv(os.path.join(draft, "uv")), own)
    except Problem as problem:
        raise Problem(
            "There is no uv {}.{} or later, and pip could not fetch it.".format(*_OLDEST_UV)
            + f" Put one on PATH or in ~/.local/bin.\n{problem}"
        ) from None
    return own


def _version_of(uv: str) -> "tuple[int, ...]":
    try:
        said = subprocess.run([uv, "--version"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout
    except OSError:
        return ()
    return tuple(map(int, re.findall(rb"\d+", said)[:2]))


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
    def __init__(self, folder: str, uv: str, start_in: str, sent: "dict[str, Any]") -> None:
        self.folder, self._uv, self._flags, self._sent = folder, uv, index_flags(), sent
        suit_uv_to_a_cluster()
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

    def compile(self) -> None:
        """Compile the packages to bytecode, or every worker would do so on the shared disk.

        Errors are ignored, since some packages hold files that fail.
        """
        python, library = os.path.join(self.environment, "bin", "python"), os.path.join(self.environment, "lib")
        with contextlib.suppress(Problem):
            run(
                [python, "-W", "ignore", "-m", "compileall", "-qq", "-j4", "-x", "/site-packages/.*/tests/", library],
                self.folder,
            )

    def install_requirements(self, files: "dict[str, str]") -> None:
        paths = self._archives(files)
        given = []
        for flag, name in (("-r", "requirements.txt"), ("-c", "constraints.txt")):
            words = re.split(r"([\s;]+)", files.get(name, ""))
            text = "".join("file://" + quote(paths[word]) if word in paths else word for word in words)
            given += [flag, self.write(name, text)] if name in files else []
        self.install("--reinstall", *given)  # or uv's cache would give an earlier build of a folder or a URL

    def install_lock(self, files: "dict[str, str]") -> None:
        """Install a lock's packages: from the site's index if the hashes match there, else from where the lock says."""
        local, paths = json.loads(files.get(LOCAL, "{}")), self._archives(files)
        own, folders = local.get("files", {}), local.get("folders", ())
        export = [self._uv, "export", "--frozen", "--no-header", "--no-annotate", "--python", self.environment]
        left_out = [f"--no-emit-package={name}" for name in folders] if local else ["--no-emit-local"]
        run([*export, *left_out, *local.get("choices", ()), "--quiet", "-o", "requirements.txt"], self.folder)
        with open(os.path.join(self.folder, "requirements.txt"), encoding="utf-8") as file:
            lines = file.read().replace("\\\n", " ").splitlines()
        others = [line for line in lines if _name_in(line) not in own]
        if others:
            self._install_locked(others, [*own, *folders], local.get("choices", []))
        for line in (line for line in lines if _name_in(line) in own):
            name, condition = _name_in(line), "".join(re.findall(r" ;.*", line.partition("--hash")[0]))
            links = tempfile.mkdtemp(dir=self.folder)
            for path in own[name]:
                os.symlink(paths[path], os.path.join(links, os.path.basename(path)))
            # A wheel that fits is among these. An sdist is named directly, since its build needs the index.
            if any(path.endswith(".whl") for path in own[name]):
                pin = name + "".join(re.findall(r"^\S+?(==\S+)", line)) + condition
                self.install("--no-deps", "--no-config", "--no-index", "--find-links", links, pin)
            else:
                self.install("--no-deps", "--no-config", f"{name} @ file://{quote(paths[own[name][0]])}{condition}")

    def _install_locked(self, lines: "list[str]", local: "list[str]", choices: "list[str]") -> None:
        first = ""
        if all("--hash" in line or "==" not in line.partition(";")[0] for line in lines):  # else any namesake would do
            try:
                return self.install("--no-deps", "-r", self.write("some.txt", "\n".join(lines)))
            except Problem as problem:
                first = f"{problem}\n"
        os.environ["UV_PROJECT_ENVIRONMENT"] = self.environment
        left_out = [f"--no-install-package={name}" for name in local] or ["--no-install-local"]
        try:
            run([self._uv, "sync", "--frozen", *left_out, *choices, "--python", self.environment], self.folder)
        except Problem as second:
            raise Problem(f"{first}From the addresses in uv.lock:\n{second}") from None

    def install_same(self, files: "dict[str, str]") -> None:
        """Install the driver's packages, and list those that are left out.

        A laptop has packages that no cluster can have, and versions that contradict each other.
        """
        pins = {_name_in(pin): pin for pin in files["requirements.txt"].splitlines()}
        at_driver = json.loads(files.get(INSTALLED, "{}"))
        failures = {name: "it came from no index" for name, one in at_driver.items() if one["is_own"]}
        failures.update(self._unlike_the_drivers([pins[name] for name in pins if name not in failures], at_driver))
        failures.update(self._install_each([pins[name] for name in pins if name not in failures]))
        kept = [pins[name] for name in pins if name not in failures]
        barred = [name + " ; sys_platform == 'never'" for name in failures]
        reasons = self._install_own(failures, at_driver)
        left_out = [f"{pins[name].split(' ;')[0]}: {reason}" for name, reason in reasons.items()]
        if left_out and not _packages_in(self.environment):
            raise Problem("No package could be installed.\n" + "\n".join(left_out[:5]))
        # Only now what they need on this platform alone, such as torch's CUDA libraries.
        # As an override, a pin that is for the laptop's platform would bar its package where this one needs it too.
        elsewhere = [pin for pin in kept if " ; " in pin and not pin.endswith("'never'")]
        overrides = self.write("overrides.txt", "\n".join([pin for pin in kept if pin not in elsewhere] + barred))
        constraints = self.write("constraints.txt", "\n".join(pin.split(" ; ")[0] for pin in elsewhere))
        try:
            self.install("-r", self.write("some.txt", "\n".join(kept)), "--overrides", overrides, "-c", constraints)
        except Problem as problem:
            left_out.append(f"what the others need on this platform: {_reason(problem)}")
        if left_out:
            self.write(os.path.join("environment", LEFT_OUT), "\n".join("  " + line for line in left_out))

    def _unlike_the_drivers(self, pins: "list[str]", at_driver: "dict[str, Any]") -> "dict[str, str]":
        """The packages that the index lacks or has only a namesake of, with the reasons.

        Wheels are unpacked aside, so none of their code runs.
        """
        aside = os.path.join(self.folder, "aside")
        pins = [pin for pin in pins if _name_in(pin) in at_driver and " @ " not in pin]
        failures = self._install_each(pins, "--only-binary=:all:", "--prefix", aside)
        for theirs in map(describe, map(InstalledPackage, _packages_in(aside))):
            if not is_same_package(at_driver[theirs["name"]], theirs):
                failures[theirs["name"]] = "the index has another package of that name and version"
        shutil.rmtree(aside, ignore_errors=True)
        return failures

    def _install_own(self, failures: "dict[str, str]", at_driver: "dict[str, Any]") -> "dict[str, str]":
        """Install the failed packages from the driver's files. Returns those that fail again, with both reasons."""
        left_out = {}
        for name in failures:
            if not at_driver.get(name, {}).get("digest"):
                left_out[name] = "its installer listed no files"
            elif at_driver[name]["machine"] not in ("", this_machine()):
                left_out[name] = "it is compiled for " + at_driver[name]["machine"]
        for name, path in self._received([name for name in failures if name not in left_out]).items():
            left_out.update(
                self._install_each([f"{name} @ file://{quote(path)}"]) if path else {name: "it is too large"}
            )
        return {name: f"{failures[name]}; the driver's cannot be used: {why}" for name, why in left_out.items()}

    def _install_each(self, pins: "list[str]", *flags: str) -> "dict[str, str]":
        """Install as many of the pins as possible. Returns the names of those that failed, each with the reason."""
        try:
            if pins:
                self.install("--no-deps", *flags, "-r", self.write("some.txt", "\n".join(pins)))
            return {}
        except Problem as problem:
            reason = _reason(problem)
        if len(pins) == 1:
            return {_name_in(pins[0]): reason}
        half = len(pins) // 2
        return {**self._install_each(pins[:half], *flags), **self._install_each(pins[half:], *flags)}

    def _archives(self, files: "dict[str, str]") -> "dict[str, str]":
        """Where each of the driver's wheels and sdists is. One is sent unless this machine has the very same file."""
        paths = {}
        archives = json.loads(files.get(ARCHIVES, "{}"))
        for source, (path, digest) in archives.items():
            with contextlib.suppress(OSError):
                if file_digest(path) == digest:
                    paths[source] = path
        return {**paths, **self._received([source for source in archives if source not in paths])}

    def _received(self, names: "list[str]") -> "dict[str, str]":
        """The path of each file that the driver has sent, or "" for one that is too large to send."""
        if set(names) - set(self._sent):
            raise OwnPackagesNeeded(*names)
        paths = dict.fromkeys(names, "")
        for name in filter(self._sent.get, names):
            paths[name] = os.path.join(tempfile.mkdtemp(dir=self.folder), self._sent[name][0])
            with open(paths[name], "wb") as file:
                file.write(base64.b64decode(self._sent[name][1]))
        return paths


def _packages_in(prefix: str) -> "list[str]":
    return glob.glob(os.path.join(glob.escape(prefix), "lib*/*/site-packages/*.dist-info"))


def _reason(problem: Problem) -> str:
    """Why a package failed, in one line. Trouble that may pass is raised, so that no environment keeps a gap for it."""
    if _NETWORK_TROUBLE.search(str(problem)) or not _THE_PACKAGES_FAULT.search(str(problem)):
        raise problem
    text = " ".join(re.sub(r"[^\x20-\x7e]", " ", str(problem)).split())
    return re.sub(r"^.*?when resolving dependencies:? (cause: )?|,? we can conclude[^.]*", "", text)[:400]


def take_turn(place: str) -> bool:
    """Wait for any other builder, and take the lock until this process ends. False if the file system has no locks."""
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


def build(place: str, kind: str, python: str, files: "dict[str, str]", folder: str, sent: "dict[str, Any]") -> None:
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
        draft = Draft(made, find_uv(cache, made), folder, sent)
        for name, text in files.items():
            draft.write(name, text)
        draft.create(python, sys.argv[1])
        if kind == "same":
            draft.install_same(files)
        elif kind == "lock":
            draft.install_lock(files)
        else:
            draft.install_requirements(files)
        draft.compile()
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
    except OwnPackagesNeeded as needs:
        print(NEEDS + json.dumps(needs.args))
    except (Problem, OSError, configparser.Error) as problem:
        sys.stdout.buffer.write(f"{PROBLEM}{problem}\n".encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    main()

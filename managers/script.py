"""The POSIX shell script that prepares a worker's surroundings and then becomes the worker.

Each way in which it can fail has an exit code of its own, which tells the cause even when the log is out of reach.
"""

import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from shlex import join, quote

from managers import client_context
from managers.base import ClusterManager
from managers.text import without_credentials

NO_FOLDER = 96
NO_INTERPRETER = 97
OTHER_PYTHON = 100
"""The exit code for a Python 3 that is not the driver's, before its minor version is added."""
SETUP_FAILED = 200
"""The exit code for a failed `setup` line. For the first `NUMBERED_LINES` lines, the line's number is added."""
NUMBERED_LINES = 50
USUAL_PYTHONS = "python3 python /usr/libexec/platform-python"
"""Shell words for `exec_any_python`. The last is all that a bare RHEL 8 has."""

_VERSION = "{}.{}".format(*sys.version_info)
_FOLDER_FIX = "Create the folder there, or pass cwd= a folder that the workers can see."
_INTERPRETER_FIX = (
    f"Pass python= the path of a Python {_VERSION} on that machine, or load one with setup=."
    " Or pass packages='same', which builds one there with your packages."
)
_SETUP_FIX = "Correct that line, or end it with `|| true` if it may fail."

# `ssh HOST command` reads no profile, and that is where sites and users say where their modules are. The profile runs
# in a shell of its own, since it may print, change folder or start another shell.
_MODULES_AS_AT_LOGIN = r"""if [ -n "${SSH_CONNECTION:-}" -a -z "${SSH_TTY:-}" ]; then
    eval "$(bash -lc 'for name in $(compgen -e | grep -E "^(MODULEPATH|MODULESHOME|MODULES_CMD|LMOD_CMD)"); do
        printf "\n_w_login export %s=%q\n" "$name" "${!name}"
    done' </dev/null 2>/dev/null | sed -n 's/^_w_login //p')"
fi
"""

# `module` is a shell function, which only login shells define and only bash inherits.
_DEFINE_MODULE = """\
if ! command -v module >/dev/null 2>&1; then
    if [ -x "${LMOD_CMD:-${MODULES_CMD:-}}" ]; then
        module() { _w_code=$("${LMOD_CMD:-$MODULES_CMD}" sh "$@"); _w_status=$?; eval "$_w_code" && return $_w_status; }
    else
        for _w_file in /etc/profile.d/*lmod*.sh /etc/profile.d/*modules*.sh "${MODULESHOME:-/usr/share/modules}/init/sh"
        do [ -r "$_w_file" ] && . "$_w_file"; done </dev/null >/dev/null 2>&1
    fi
fi"""

# Not `set -e`: that misses `a && b`, names nothing, and breaks sourced scripts that were not written for it.
# Lines are gathered until they parse, so that an `if`, a loop or a here-document can span several.
# A `set -v` or `set -x` among them must end with them, or it would print the secret and the variables that follow.
_RUN_LINES = """\
_w_failed() {{
    _w_status=$?; trap - EXIT
    printf 'workers: {label} line %s failed with code %s on %s: %s' "$_w_first" $_w_status "$(uname -n)" "$_w_shown" >&2
    exit $(({base} + (_w_first <= {numbered} ? _w_first : 0)))
}}
trap _w_failed EXIT
_w_lines= _w_number=0
for _w_line in {lines}; do
    _w_number=$((_w_number + 1))
    [ -n "$_w_lines" ] || _w_first=$_w_number _w_shown=
    _w_lines="$_w_lines$_w_line
"
    case $_w_number in {masked}*) ;; esac
    _w_shown="$_w_shown$_w_line
"
    (eval "_w_parses() {{ :; $_w_lines}}") 2>/dev/null || [ $_w_number = {count} ] || continue
    eval "$_w_lines" || _w_failed
    _w_lines=
done </dev/null
trap - EXIT; set +euvx"""


def worker_script(
    manager: ClusterManager,
    args: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    secret: str | None = None,
    remote: bool = False,
) -> str:
    """Lines that enter the manager's folder, set its variables, run its `setup`, and become `python *args`.

    An explicit `cwd` or `python` must exist. By default they are the driver's own, where those exist; otherwise the
    folder in which the script started, and the first Python of the driver's minor version on PATH.

    Args:
        env: more variables, which the user's own override.
        secret: written into the script as the worker's input. Without it the worker gets the script's input, untouched.
        remote: the script runs behind SSH, where a Python that `setup` puts on PATH is preferred to the driver's.
    """
    variables = {**(env or {}), **manager.worker_environment()}
    start = " ".join(['exec "$_w_python"', *map(quote_path, manager.python_arguments), join(args)])
    lines = [
        enter_folder(manager.cwd),
        *(f"export {name}={quote(value)}" for name, value in variables.items()),
        checked_lines(manager.setup),
        _find_python(manager.python, prefer_path=remote and bool(manager.setup)),
        'export PATH="${_w_python%/*}:$PATH"' if manager.packages else "",
        _into_container(manager, variables),
        start if secret is None else with_input(start, secret),
    ]
    return "\n".join(filter(None, lines))


def _into_container(manager: ClusterManager, variables: Mapping[str, str]) -> str:
    """Shell lines that pass the variables on to an Apptainer or Singularity container.

    Under `--cleanenv` or `--containall`, only variables with the runtime's prefix get in.
    """
    programs = {os.path.basename(word) for word in (manager.python or "", *manager.python_arguments)}
    if not manager.python_arguments or not programs & {"apptainer", "singularity"}:
        return ""
    told = "$(env | sed -n 's/^\\(WORKERS_[A-Z_]*\\)=.*/\\1/p')"
    gpus = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES"
    # Apptainer would evaluate these values as shell code. Only then is that turned off, since `--env` may count on it.
    is_awkward = any(re.search(r'[$`"\\]', value) for value in variables.values())
    return ("export APPTAINER_NO_EVAL=1 SINGULARITY_NO_EVAL=1\n" if is_awkward else "") + (
        f"for _w_name in {' '.join(variables)} {gpus} {told}; do\n"
        '    _w_value=$(printenv "$_w_name") &&\n'
        '        export "APPTAINERENV_$_w_name=$_w_value" "SINGULARITYENV_$_w_name=$_w_value"\n'
        "done"
    )


def checked_lines(entries: Sequence[str], label: str = "setup") -> str:
    """Run a user's shell lines in the current shell, with no input. One that fails is named and ends the script."""
    lines = _split(entries)
    if not lines:
        return ""
    shown = enumerate(map(without_credentials, lines), start=1)
    masked = "".join(f"{number}) _w_line={quote(text)};; " for number, text in shown if text != lines[number - 1])
    run = _RUN_LINES.format(
        label=label, base=SETUP_FAILED, numbered=NUMBERED_LINES, lines=join(lines), masked=masked, count=len(lines)
    )
    uses_modules = any(re.search(r"\bmodule\s", line) for line in lines)
    return f"{_MODULES_AS_AT_LOGIN * uses_modules}{_DEFINE_MODULE}\n{run}"


def with_input(command: str, text: str) -> str:
    """Shell text that runs `command` with exactly the lines of `text` as its input."""
    end = "END_OF_INPUT"
    while end in text:
        end += "_"
    lines = text.removesuffix("\n")
    return f"{command} <<'{end}'\n{lines}\n{end}"


def run_from(path: str) -> str:
    """Shell lines that run the file in the current shell, or end the script with the reason."""
    missing = "workers: cannot read %s on %s. Pass Cluster(log_dir=) a folder that the nodes share.\\n"
    file = quote(path)
    return f'[ -r {file} ] || {{ printf {quote(missing)} {file} "$(uname -n)"; exit 1; }}\n. {file}'


def script_command(script: str) -> tuple[list[str], dict[str, str]]:
    """The argv and the variables that run `script`, under bash where there is one, since `setup` lines often need it.

    The script travels in the environment because it holds the user's `env`, which `ps` would show to everyone.
    """
    pick = 'exec "$(command -v bash || echo /bin/sh)" -c \'eval "$WORKERS_SCRIPT"\''
    return ["/bin/sh", "-c", pick], {"WORKERS_SCRIPT": f"unset WORKERS_SCRIPT\n{script}"}


def explain_exit(manager: ClusterManager, code: int) -> tuple[str, str]:
    """What an exit code of `worker_script` means (negative for a signal), and the likely fix if there is one."""
    lines, number = _split(manager.setup), code - SETUP_FAILED
    if code == NO_FOLDER:
        return f"exit code {code}: the working folder {manager.cwd} does not exist there", _FOLDER_FIX
    if code == NO_INTERPRETER:
        return (
            f"exit code {code}: the interpreter {manager.python or f'Python {_VERSION}'} was not found",
            _INTERPRETER_FIX,
        )
    if OTHER_PYTHON < code <= OTHER_PYTHON + 25:
        found = f"the interpreter there is Python 3.{code - OTHER_PYTHON}, and the driver runs {_VERSION}"
        return f"exit code {code}: {found}", _INTERPRETER_FIX
    if lines and 0 <= number <= min(len(lines), NUMBERED_LINES):
        which = (
            f"setup line {number} failed: {without_credentials(lines[number - 1])}" if number else "a setup line failed"
        )
        return f"exit code {code}: {which}", _SETUP_FIX
    if code < 0:
        return f"killed by {next((known.name for known in signal.Signals if known == -code), f'signal {-code}')}", ""
    return f"exit code {code}", ""


def quote_path(path: str) -> str:
    """The path as one shell word, in which only a leading `~` has a meaning."""
    return '"$HOME"' + (quote(path[1:]) if path[1:] else "") if path.partition("/")[0] == "~" else quote(path)


def _split(entries: Sequence[str]) -> list[str]:
    return [line for entry in entries for line in re.split(r"\r?\n", entry.lstrip("\ufeff").rstrip("\r\n"))]


def _fail(message: str, code: int) -> str:
    return f"""{{ printf 'workers: %s on %s\\n' {quote(message)} "$(uname -n)" >&2; exit {code}; }}"""


def enter_folder(cwd: str | None) -> str:
    """A line that enters `cwd` or ends the script. For None it enters the driver's folder, where that exists."""
    if cwd is not None:
        missing = _fail(f"the working folder {cwd} does not exist or cannot be entered", NO_FOLDER)
        return f"CDPATH= cd -- {quote_path(cwd)} 2>/dev/null || {missing}"
    try:
        return f"cd {quote(client_context.folder())} 2>/dev/null || :"
    except FileNotFoundError:
        return ""


def surely_missing(folder: str) -> str:
    """Shell lines that succeed if no node can have the folder.

    That is so if it is missing here, from the home or from a shared file system.
    """
    return f"""\
folder={quote_path(folder)}
[ ! -d "$folder" ] || exit 1
until [ -d "$folder" ]; do folder=$(dirname -- "$folder"); done
CDPATH= cd -- "$folder" || exit 1
case $PWD/ in "${{HOME:-/nowhere}}"/*) exit 0 ;; esac
stat -f -c %T . | grep -qE '^(nfs|lustre|gpfs|fhgfs|beegfs|ceph|panfs)'"""


def exec_any_python(candidates: str, arguments: str) -> str:
    """A line that becomes the first Python 3.6 or later among these shell words, or does nothing if there is none.

    That is enough for the programs that need only the standard library. A worker needs the driver's minor version.
    """
    fits = quote("import sys; sys.exit(sys.version_info < (3, 6))")
    check = f'"$_w_python" -ISc {fits} </dev/null >/dev/null 2>&1'
    return f'for _w_python in {candidates}; do if {check}; then exec "$_w_python" {arguments}; fi; done'


def _find_python(python: str | None, *, prefer_path: bool) -> str:
    if python is not None:
        missing = _fail(f"the interpreter {python} was not found", NO_INTERPRETER)
        return f'_w_python=$(command -v -- {quote_path(python)}) && [ -f "$_w_python" -a -x "$_w_python" ] || {missing}'
    on_path = ["python3", "python", f"python{_VERSION}"]
    candidates = [*on_path, sys.executable] if prefer_path else [sys.executable, *on_path]
    fits = quote(f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})")
    missing = _fail(f"no Python {_VERSION} interpreter was found (tried {', '.join(candidates)})", NO_INTERPRETER)
    return (
        f"for _w_python in {join(candidates)} ''; do\n"
        f'    [ -n "$_w_python" ] || {missing}\n'
        f'    "$_w_python" -S -c {fits} </dev/null >/dev/null 2>&1 && break\n'
        "done"
    )

"""Files that only their owner can read, for a secret that cannot travel on standard input."""

from shlex import quote

from managers.launch import ManagerError
from managers.shell import Shell

# Written aside and renamed, so that neither the mode of an older file nor a link in its place matters.
_WRITE = 'mkdir -p "${1%/*}" && new=$(mktemp "$1.XXXXXX") && cat >"$new" && chmod 700 "$new" && mv -f "$new" "$1"'


def cache_folder(shell: Shell) -> str:
    """Under home, the folder that nodes most often share."""
    return f"{shell.environment().get('HOME') or '/tmp'}/.cache/hpc-workers"


def write_private(shell: Shell, path: str, text: str) -> None:
    """Raises ManagerError if it cannot be written."""
    done = shell.run(["sh", "-c", _WRITE, "sh", path], stdin=text)
    if done.code != 0:
        raise ManagerError(f"Could not write {path}: {done.stderr.strip()}")


def run_from(path: str) -> str:
    """Shell lines that run the file in the current shell, or end the script with the reason."""
    missing = "workers: cannot read %s on %s. Pass Cluster(log_dir=) a folder that the nodes share.\\n"
    file = quote(path)
    return f'[ -r {file} ] || {{ printf {quote(missing)} {file} "$(uname -n)"; exit 1; }}\n. {file}'

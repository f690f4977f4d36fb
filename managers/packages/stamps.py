"""Says what the repositories, URLs and paths among some requirements hold just now, as seen from the far side.

The same words may mean other code tomorrow, so the answer is part of an environment's name. This file's text is run
on the far side, by any Python from 3.6.
"""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

ANSWER, PROBLEM = "workers-answer: ", "workers-problem: "

_SOURCE_FILE = re.compile(r".*\.(whl|zip|gz|bz2|xz|py|pyx|pxd|toml|cfg|c|cc|cpp|cu|h|hpp|rs|f|f90)$", re.IGNORECASE)


def commit(source: str) -> str:
    """The source `git+URL@branch#more`, with the branch's commit in place of the branch."""
    address, mark, fragment = source[len("git+") :].partition("#")
    found = re.match(r"(\w+://[^/]*/[^@]*)(?:@(.+))?$", address)
    if not found or re.match(r"[0-9a-f]{40}$", found.group(2) or ""):
        return source
    url, ref = found.group(1), os.path.expandvars(unquote(found.group(2) or "HEAD"))
    done = subprocess.run(  # noqa: UP022 - Python 3.6 has no capture_output
        ["sh", "-c", 'GIT_TERMINAL_PROMPT=0 exec git ls-remote -- "$0" "$1" "$1^{}"', os.path.expandvars(url), ref],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip()
        sys.exit(f"{PROBLEM}git cannot tell which commit {source} is now. Make it reachable, or name a commit.\n{why}")
    commits = {line.split()[1]: line.split()[0] for line in done.stdout.decode(errors="replace").splitlines()}
    for name in (f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", ref):
        if name in commits:
            return f"git+{url}@{commits[name]}{mark}{fragment}"
    return source  # the start of a commit's id, or a mistake that uv will name


def url_stamp(url: str) -> str:
    from urllib.request import HTTPBasicAuthHandler, HTTPPasswordMgrWithPriorAuth, Request, build_opener

    parts, passwords = urlsplit(url), HTTPPasswordMgrWithPriorAuth()
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if parts.username:
        passwords.add_password(None, bare, unquote(parts.username), unquote(parts.password or ""), True)
    try:
        with build_opener(HTTPBasicAuthHandler(passwords)).open(Request(bare), timeout=30) as reply:
            if reply.headers["ETag"]:
                return str(reply.headers["ETag"])
            digest = hashlib.sha256()
            for block in iter(lambda: reply.read(1 << 20), b""):
                digest.update(block)
            return digest.hexdigest()
    except (OSError, ValueError):
        return os.urandom(8).hex()  # uv may have a way in that we lack, and nothing shows that the file is the same


def path_stamp(path: str) -> str:
    files = [path] if os.path.isfile(path) else []
    for folder, inner, names in os.walk(path):
        # A build writes into the folder, and must not thereby call for the next.
        inner[:] = [one for one in inner if not re.match(r"\.|(build|target|venv)$|.*\.egg-info$", one)]
        files += [os.path.join(folder, name) for name in names if _SOURCE_FILE.match(name)]
    digest = hashlib.sha256()
    for file in sorted(files):
        with contextlib.suppress(OSError):
            digest.update(ascii((file, os.stat(file).st_size, os.stat(file).st_mtime_ns)).encode())
    return digest.hexdigest()


def stamp(source: str, folder: str) -> str:
    if source.startswith("git+"):
        return commit(source)
    source = os.path.expandvars(source)  # as uv does with `${NAME}`
    if source.startswith(("http://", "https://")):
        return url_stamp(source)
    return path_stamp(os.path.join(folder, local_path(source)))


def local_path(source: str) -> str:
    if not source.startswith("file:"):
        return source
    from urllib.request import url2pathname

    return url2pathname(urlsplit(source).path)


if __name__ == "__main__":
    task = json.loads(sys.stdin.readline())
    print(ANSWER + json.dumps({source: stamp(source, task["folder"]) for source in task["sources"]}))

"""Fills a sample's folder with what a release stores. Run it once for a release, as root, from the repository:

    unshare --uts --mount --net --pid --fork --mount-proc .venv/bin/python tests/stored/make.py COMMIT

tests/stored/COMMIT/project must exist. Never make a sample anew: it stands for users' data. The work runs under /mnt on
a host named `sample`, so that nothing of this machine is stored.
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

STORE = """
import contextlib
workers.add_workers(1)
journaled(3)
for job in submitted():
    job.wait()
with workers.attach("scan") as cluster:
    workers.add_workers(1)
    named_fits()
    with contextlib.suppress(RuntimeError):
        named_training()
    cluster.saved["call"] = workers.remote_call(model.fit, workers.ANY, 5)
    cluster.saved["shared"] = workers.share({"best": model.Fit(7)})
    cluster.saved["call"].result()
    cluster.close()
"""


def run(*argv, **options):
    return subprocess.run(argv, check=True, **options)


def main(commit):
    assert os.getpid() == 1, "run it under unshare"
    sample, project = Path(__file__).resolve().with_name(commit), Path("/mnt/project")
    socket.sethostname("sample")
    run("ip", "link", "set", "lo", "up")
    run("mount", "-t", "tmpfs", "none", "/mnt")
    for folder in ("/mnt/python", "/mnt/release", "/mnt/site-packages", "/mnt/home"):
        os.mkdir(folder)
    run("mount", "--bind", sys.base_prefix, "/mnt/python")
    run("mount", "--bind", sysconfig.get_path("purelib"), "/mnt/site-packages")
    archive = run("git", "archive", commit, "workers", "managers", capture_output=True).stdout
    run("tar", "-x", "-C", "/mnt/release", input=archive)
    shutil.copytree(sample / "project", project)
    (project / "script.py").write_text((project / "work.py").read_text() + STORE)
    env = {"PATH": "/usr/bin:/bin", "HOME": "/mnt/home", "PYTHONPATH": "/mnt/release:/mnt/site-packages"}
    run("/mnt/python/bin/python3", "script.py", cwd=project, env=env | {"PYTHONDONTWRITEBYTECODE": "1"})
    cluster = Path("/mnt/home/.local/state/hpc-workers/clusters/scan")
    for folder in (project / "journals", project / "runs", cluster):
        shutil.copytree(folder, sample / folder.name, ignore=shutil.ignore_patterns("__pycache__"))


if __name__ == "__main__":
    main(sys.argv[1])

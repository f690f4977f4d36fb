"""A private Slurm cluster, made by tests/labs/slurm-lab."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from managers import janitor
from tests.support import alive, require, wait_until

SCRIPT = str(Path(__file__).parents[1] / "labs" / "slurm-lab")
PORTS_PER_LAB = 200


class SlurmLab:
    """Nodes n1-n3 with 8 CPUs and 4000 MB each, two GPUs on n3, and the partitions main, short, spot and high."""

    def __init__(self, folder):
        self.folder = folder
        self.conf = folder / "slurm.conf"
        self.env = {"SLURM_CONF": str(self.conf)}
        self.scratch = folder / "scratch"
        """With network namespaces, each host has a folder of its own at this path."""
        self.prefix = self.on("login")
        """Put this before a command to run it on the login node."""

    def on(self, host):
        return [SCRIPT, "on", str(self.folder), host]

    def run(self, *argv, host="login", check=True, **options):
        """What a command prints on one of the hosts."""
        done = subprocess.run([*self.on(host), *map(str, argv)], capture_output=True, text=True, timeout=60, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def queue(self, fields="%i", *filters):
        """A line for each job or array element that is waiting, running or completing."""
        return self.run("squeue", "--noheader", "--array", f"--format={fields}", *filters).splitlines()

    def wait_until_empty(self, timeout=15):
        wait_until(lambda: not self.queue(), timeout, "Slurm's queue to empty")

    def submit(self, *flags, command="exec sleep 600"):
        """Someone else's job. Returns its id."""
        return self.run("sbatch", "--parsable", "--output=/dev/null", *flags, f"--wrap={command}")

    def reset(self):
        if jobs := self.queue():
            self.run("scancel", "--quiet", *jobs, check=False)
        self.run("scontrol", "update", "nodename=n[1-3]", "state=resume", check=False)
        self.wait_until_empty(30)
        wait_until(lambda: self.run("sinfo", "-h", "-p", "main", "-o", "%D %t") == "3 idle", 30, "idle nodes")

    @property
    def controller_pid(self):
        return int((self.folder / "run" / "slurmctld.pid").read_text())

    @contextlib.contextmanager
    def controller_away(self):
        os.kill(pid := self.controller_pid, signal.SIGTERM)
        wait_until(lambda: not alive(pid))
        try:
            yield
        finally:
            subprocess.run([SCRIPT, "controller", str(self.folder)], check=True)


@contextlib.contextmanager
def slurm_lab(*options):
    """Start a lab with slurm-lab's options, and end it afterwards, even if the tests are killed."""
    programs = {"slurmctld": "slurm-wlm", "munged": "munge", "ss": "iproute2"}
    programs |= {"nft": "nftables"} if "--firewall" in options else {}
    if "--dbd" in options:
        programs |= {"slurmdbd": "slurmdbd", "mariadbd": "mariadb-server-core", "mariadb": "mariadb-client-core"}
    for program, package in programs.items():
        require(shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"), f"needs `apt install {package}`")
    require(os.geteuid() == 0, "a private Slurm cluster needs root")
    require("--cgroup" not in options or Path("/sys/fs/cgroup/memory").is_dir(), "this lab needs cgroup v1")
    # Not under pytest's folder: munge's socket needs a short path that every user can reach.
    folder = Path(tempfile.mkdtemp(prefix="slurm-lab-", dir="/tmp"))
    folder.chmod(0o755)
    down = [SCRIPT, "down", str(folder)]
    release_guard = janitor.guard(down, os.environ)
    try:
        with _free_ports() as port:
            up = subprocess.run([SCRIPT, "up", folder, "--port", str(port), *options], capture_output=True, text=True)
            assert up.returncode == 0, up.stderr + "".join(log.read_text()[-1000:] for log in folder.glob("log/*"))
            yield SlurmLab(folder)
    finally:
        subprocess.run(down, check=True)
        release_guard()
        shutil.rmtree(folder)


@contextlib.contextmanager
def _free_ports():
    """A block of ports below the ephemeral range. Holding one that Slurm leaves unused keeps other labs out of it."""
    for first in range(22000, 32000, PORTS_PER_LAB):
        with contextlib.suppress(OSError):
            for port in range(first, first + 6):
                socket.create_server(("127.0.0.1", port)).close()
            claim = socket.create_server(("127.0.0.1", first + 9))
            break
    else:
        raise RuntimeError("no free block of ports")
    with claim:
        yield first

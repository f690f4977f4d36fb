"""What the chaos run does to a cluster. It signals only processes that it has shown to be its own lab's."""

import contextlib
import os
import subprocess
import time

import psutil

from workers import worker_info

_NODES = ("n1", "n2", "n3")
_OUTAGE_SECONDS = 3
_LINK_RULES = """
table inet {table} {{
    set rejected {{ type inet_service . inet_service; }}
    set dropped {{ type inet_service . inet_service; }}
    set unplugged {{ type inet_service; flags timeout; }}
    chain input {{
        type filter hook input priority 0;
        tcp flags & rst == 0 tcp sport . tcp dport @rejected reject with tcp reset
        tcp sport . tcp dport @dropped drop
        tcp sport @unplugged drop
        tcp dport @unplugged drop
    }}
}}
"""


class Missed(Exception):
    """The victim was already gone, or the fault does not apply to it."""


class Faults(contextlib.ExitStack):
    """Each public method is a fault. It takes the victim's group and its WorkerInfo."""

    def __init__(self, lab, group_size):
        super().__init__()
        self._lab, self._group_size = lab, group_size
        self._namespaces = {lab.run("readlink", "/proc/self/ns/uts", host=node) for node in _NODES}
        self._table = f"chaos{os.getpid()}"
        _nft(_LINK_RULES.format(table=self._table))
        self.callback(_nft, f"delete table inet {self._table}")

    def on_nodes(self):
        """The live processes of the lab's nodes."""
        return {process for process in psutil.process_iter() if self._is_on_a_node(process.pid)}

    def kill_runner(self, group, worker):
        self._runner(worker).kill()

    def kill_supervisor(self, group, worker):
        self._supervisor(worker).kill()

    def kill_job(self, group, worker):
        colleagues = [info for info in map(worker_info, group) if info.job == worker.job]
        for supervisor in [self._supervisor(info) for info in colleagues]:
            supervisor.kill()

    def requeue_job(self, group, worker):
        if not self._slurm("scontrol", "requeue", worker.job):
            raise Missed  # srun's jobs cannot be requeued

    def cancel_job(self, group, worker):
        """A cancelled job is not replaced, so this asks for new workers, as its user would have to."""
        doomed = [id for id in group if worker_info(id).job == worker.job]
        if not self._slurm("scancel", worker.job):
            raise Missed
        while any(worker_info(id).state != "lost" for id in doomed):
            time.sleep(0.05)
        group.scale(self._group_size)

    def reset_link(self, group, worker):
        self._block("rejected", worker)

    def silence_link(self, group, worker):
        self._block("dropped", worker)

    def reset_all_links(self, group, worker):
        for colleague in map(worker_info, group):
            self._block("rejected", colleague)

    def unplug_driver(self, group, worker):
        """No packet gets to or from the driver's port, for long enough that every link is given up."""
        _nft(f"add element inet {self._table} unplugged {{ {self._ports(worker)[1]} timeout {_OUTAGE_SECONDS}s }}")
        time.sleep(2 * _OUTAGE_SECONDS)  # two outages in a row would add up to more than the liveness

    def restart_controller(self, group, worker):
        """With a loss meanwhile, about which the driver can ask nobody, and which it cannot yet make good."""
        with self._lab.controller_away(), contextlib.suppress(Missed, psutil.NoSuchProcess):
            self.kill_supervisor(group, worker)
            time.sleep(1)

    def _slurm(self, *argv):
        return subprocess.run([*self._lab.prefix, *argv], capture_output=True, timeout=60).returncode == 0

    def _block(self, how, worker):
        near, far = self._ports(worker)
        _nft(f"add element inet {self._table} {how} {{ {near} . {far}, {far} . {near} }}")

    def _ports(self, worker):
        """The worker's end of its link, and the driver's."""
        links = [link for link in self._supervisor(worker).net_connections("tcp") if link.raddr]
        if not links:
            raise Missed
        return links[0].laddr.port, links[0].raddr.port

    def _runner(self, worker):
        return self._ours(psutil.Process(worker.pid))

    def _supervisor(self, worker):
        return self._ours(self._runner(worker).parent())

    def _ours(self, process):
        if process is None or not self._is_on_a_node(process.pid):
            raise Missed
        return process

    def _is_on_a_node(self, pid):
        try:
            return os.readlink(f"/proc/{pid}/ns/uts") in self._namespaces
        except OSError:
            return False


CUT_LINKS = [Faults.reset_link, Faults.silence_link, Faults.reset_all_links, Faults.unplug_driver]
"""These must cost no worker, and make no item run again."""
KINDS = [
    *[Faults.kill_runner] * 3,
    *[Faults.kill_supervisor] * 2,
    Faults.kill_job,
    Faults.requeue_job,
    Faults.cancel_job,
    *CUT_LINKS,
    Faults.restart_controller,
]
"""In the proportions in which they come."""


def _nft(commands):
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    subprocess.run(["nft", "-f", "-"], input=commands, text=True, check=True, env=env)

"""A network namespace that has only loopback, in which nothing can reach another machine."""

import ipaddress
import os
import shutil
import socket
import subprocess
import sys

import psutil

# With 127.0.0.1 alone, the C library tells Slurm that the machine has no IPv4.
_RAISE_LOOPBACK = 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'


def loopback_only():
    addresses = [each for interface in psutil.net_if_addrs().values() for each in interface]
    hosts = [each.address.partition("%")[0] for each in addresses if each.family in (socket.AF_INET, socket.AF_INET6)]
    return bool(hosts) and all(ipaddress.ip_address(host).is_loopback for host in hosts)


def restart_in_namespace():
    """Run this program again from its start, in such a namespace. Returns if it is in one, or may not make one."""
    if loopback_only() or not shutil.which("unshare"):
        return
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    prefix = ["unshare", "--net", *as_user, "sh", "-c", _RAISE_LOOPBACK, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
        os.execvp(prefix[0], [*prefix, sys.executable, *sys.orig_argv[1:]])

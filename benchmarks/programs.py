"""Programs and files beside their peers: `python -m benchmarks.programs PEER CASE SIZE`, in an empty folder.

Each peer runs `echo` with two slots, and keeps every item's two outputs in files. Its start and end count.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measure import report
from benchmarks.network import loopback_only


def with_pmap(values):
    from workers import Cluster, Command

    with Cluster(listen="127.0.0.1") as cluster:
        cluster.add_workers(2)
        cluster.pmap(Command("/bin/echo {}"), values, folder="runs/{}")
    return "runs/{}/stdout.txt"


def with_the_command(values):
    words = [sys.executable, "-m", "workers", "map", "-n", "2", "--folder", "runs/{}", "/bin/echo {}"]
    subprocess.run(words, input="\n".join(values).encode(), stdout=subprocess.DEVNULL, check=True)
    return "runs/{}/stdout.txt"


def with_parallel(values):
    words = ["parallel", "--will-cite", "-j", "2", "--results", "runs", "/bin/echo {}"]
    options = {"stdout": subprocess.DEVNULL, "env": os.environ | {"HOME": os.getcwd()}}
    subprocess.run(words, input="\n".join(values).encode(), check=True, **options)
    return "runs/1/{}/stdout"


def with_hyperqueue(values):
    if not loopback_only():
        raise SystemExit("HyperQueue listens on every interface, so it runs only where there is nothing but loopback.")
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(os.path.abspath("server"), WorkerConfig(cores=2)) as cluster:
        client, job = cluster.client(), Job()
        for value in values:
            job.program(["/bin/echo", value], stdout=f"runs/{value}/stdout", stderr=f"runs/{value}/stderr")
        client.wait_for_jobs([client.submit(job)])
    return "runs/{}/stdout"


RUNNERS = {"workers": with_pmap, "cli": with_the_command, "parallel": with_parallel, "hyperqueue": with_hyperqueue}


def commands(peer, count):
    values, start = list(map(str, range(count))), time.perf_counter()
    template = RUNNERS[peer](values)
    seconds = time.perf_counter() - start
    if [Path(template.format(value)).read_text() for value in values] != [f"{value}\n" for value in values]:
        raise SystemExit("an output was wrong")
    report("commands", count / seconds)


def large_file(peer, size):
    """Down from the far end, where a worker is ready. The time for an empty file is taken off, as `scp` logs in."""
    far, config = Path("far").absolute(), os.environ["BENCH_SSH_CONFIG"]
    far.mkdir()
    (far / "empty").touch()
    with open(far / "large", "wb") as file:
        file.writelines([os.urandom(1 << 20)] * (size >> 20))

    def seconds(fetch):
        times = []
        for name in ("empty", "empty", "large"):
            start = time.perf_counter()
            fetch(name)
            times.append(time.perf_counter() - start)
        return max(times[2] - times[1], times[2] / 10)

    if peer == "scp":
        taken = seconds(lambda name: subprocess.run(["scp", "-OqF", config, f"testhost:{far}/{name}", "."], check=True))
    else:
        from managers import SSHManager
        from workers import ANY, Cluster, File

        with Cluster(listen="127.0.0.1") as cluster:
            cluster.add_workers(SSHManager("testhost", ssh_config=config, python=sys.executable, cwd=far))
            taken = seconds(lambda name: cluster.remote_call_fetch(File, ANY, name))
    subprocess.run(["cmp", "large", far / "large"], check=True)
    report("file", size / taken / 1e6)


if __name__ == "__main__":
    os.mkdir(folder := os.path.abspath(f"programs-{os.getpid()}"))
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = os.path.abspath("cache")
    try:
        {"commands": commands, "file": large_file}[sys.argv[2]](sys.argv[1], int(sys.argv[3]))
    finally:
        shutil.rmtree(folder)

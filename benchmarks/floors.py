"""What the barest program pays for the steps that keep us from a target. It writes them into docs/performance.md."""

import argparse
import asyncio
import os
import pickle
import resource
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import asyncssh
import numpy

from benchmarks import page
from benchmarks.measure import echo
from benchmarks.measure_growth import cost
from benchmarks.network import restart_in_namespace
from managers import certificates
from tests.fixtures.sshd import Sshd
from workers import ANY, Cluster, add_workers, remote_call_fetch
from workers.net import tls
from workers.worker.batches import MapSpec, run_items
from workers.worker.running import Running

_MESSAGE = bytes(100)
_ROUNDS = 9
_PIECE = 1 << 20


def tls_links(count):
    """A server's CPU for each handshake, and for each message that it answers. Only `ssl` and epoll take part."""
    context, links, readable = tls.make_server(certificates.make()).context, {}, select.epoll()

    def accept_all():
        for _ in range(count):
            link = context.wrap_socket(_prompt(listener.accept()[0]), server_side=True)
            links[link.fileno()] = link
            readable.register(link, select.EPOLLIN)

    def answer_all():
        left = count * _ROUNDS
        while left:
            for descriptor, _ in readable.poll():
                if not (message := links[descriptor].recv(4096)):
                    raise SystemExit("the other end has gone")
                links[descriptor].send(message)
                left -= 1

    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (child := os.fork()):
            _ask(listener.getsockname(), count)
        costs = cost(accept_all, count, time.thread_time)[0], cost(answer_all, count * _ROUNDS, time.thread_time)[0]
    os.waitpid(child, 0)
    for link in links.values():
        link.close()
    return costs


def _ask(address, count):
    try:
        context = tls.client_context()
        links = [context.wrap_socket(_prompt(socket.create_connection(address))) for _ in range(count)]
        for _ in range(_ROUNDS):
            for link in links:
                link.send(_MESSAGE)
            for link in links:
                link.recv(4096)
    finally:
        os._exit(0)


def _prompt(sock):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def asyncssh_echo(size):
    """The seconds for bytes to go out, and then for as many to come back, as an argument and its result do."""

    async def there_and_back(config):
        options = {"config": [config], "encryption_algs": ["aes128-gcm@openssh.com"]}
        async with asyncssh.connect(Sshd.host, **options) as login:
            started, piece = time.perf_counter(), bytes(_PIECE)
            sink = await login.create_process("cat >/dev/null", encoding=None)
            for _ in range(size // _PIECE):
                sink.stdin.write(piece)
                await sink.stdin.drain()
            sink.stdin.write_eof()
            await sink.wait()
            source, left = await login.create_process(f"head -c {size} /dev/zero", encoding=None), size
            while piece := await source.stdout.read(_PIECE):
                left -= len(piece)
            if left:
                raise SystemExit("not all came back")
            return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        server = Sshd(Path(folder))
        try:
            return median(asyncio.run(there_and_back(str(server.config))) for _ in range(3))
        finally:
            server.stop()


def item_loops(count):
    """The seconds for each item in a runner's loop, and in the `map` that Pool uses."""
    items, call, spec = list(range(count)), Running("here"), MapSpec(echo, False, None, None, False)
    loops = (lambda: run_items(call, spec, items, items, None)), (lambda: list(map(echo, items)))
    return [median(cost(loop, count)[1] for _ in range(_ROUNDS)) for loop in loops]


def round_trip_after_a_pause():
    times = []
    with Cluster(listen="127.0.0.1"):
        add_workers(2)
        for _ in range(2 * _ROUNDS):
            times.append(cost(lambda: remote_call_fetch(time.sleep, ANY, 0.1, timeout=60), 1)[1] - 0.1)
    return median(times)


def import_seconds():
    """A new Python that imports the libraries which both a driver and a worker need, and ends."""
    command = [sys.executable, "-c", "import asyncio, cloudpickle, msgpack"]
    return median(cost(lambda: subprocess.run(command, check=True), 1)[1] for _ in range(_ROUNDS))


def forest_seconds(samples):
    """To pickle it, which is the only exact test of whether it has changed; to load a call's copy; and to use that."""
    from sklearn.ensemble import RandomForestClassifier

    dice = numpy.random.default_rng(1)
    rows = dice.random((samples, 10))
    data = pickle.dumps(
        model := RandomForestClassifier(20, random_state=1).fit(rows, rows[:, 0] > dice.random(samples))
    )
    steps = (lambda: pickle.dumps(model)), (lambda: pickle.loads(data)), (lambda: model.predict(rows[:1]))
    return sum(median(cost(step, 1)[1] for _ in range(_ROUNDS)) for step in steps)


def main():
    restart_in_namespace()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.floors", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the instruments")
    quick = parser.parse_args().quick
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    links, size = (4, _PIECE) if quick else (2000, 256 << 20)
    (handshake, message), (ours, plain) = tls_links(links), item_loops(30_000)
    rows = [
        (f"a bare TLS server with {links:,} links: a handshake (ms of CPU)", 1e3 * handshake),
        ("the same: a message in, and one out (µs of CPU)", 1e6 * message),
        (f"asyncssh alone: {size >> 20} MiB out, then back (MB/s)", size / asyncssh_echo(size) / 1e6),
        ("a trivial item in a runner's loop (ns)", 1e9 * ours),
        ("the same in `map` (ns)", 1e9 * plain),
        ("a call that sleeps for 100 ms, less those (ms)", 1e3 * round_trip_after_a_pause()),
        ("a new Python that imports asyncio, cloudpickle and msgpack (ms)", 1e3 * import_seconds()),
        ("the random forest: pickling, loading and one prediction (ms)", 1e3 * forest_seconds(20 if quick else 2000)),
    ]
    print(text := page.table(["step", "cost"], [[title, page.number(value)] for title, value in rows]))
    if not quick:
        page.write_section("floors", text)


if __name__ == "__main__":
    main()

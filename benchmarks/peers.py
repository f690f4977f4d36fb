"""Each library behind the same few verbs, used as its own manual shows and with its default settings.

Start-up time is measured, so each imports its library only when it is chosen.
"""

import contextlib
import os
import sys


@contextlib.contextmanager
def named_cluster():
    """In a folder of its own, which goes only once the coordinator has stopped writing there."""
    import tempfile

    from workers import attach, cluster_folder

    with tempfile.TemporaryDirectory() as os.environ["XDG_STATE_HOME"], attach("bench") as cluster:
        try:
            yield cluster
        finally:
            cluster.close()
            cluster_folder.stop("bench", True)


class Workers:
    def __init__(self, count):
        import workers

        self._api, self._cluster = workers, contextlib.ExitStack()
        if type(self) is not Workers:  # local workers have the default cluster, as in a user's script
            self._cluster.enter_context(workers.Cluster(listen="127.0.0.1"))
        workers.add_workers(self.manager(count))

    def manager(self, count):
        return count

    def call(self, function, argument, timeout=None):
        return self._api.remote_call_fetch(function, self._api.ANY, argument, timeout=timeout)

    def calls(self, function, arguments):
        remote_call, anywhere = self._api.remote_call, self._api.ANY
        return [future.result() for future in [remote_call(function, anywhere, each) for each in arguments]]

    def map(self, function, items):
        return self._api.pmap(function, items)

    def through_a_queue(self, count):
        channel, (first, second) = self._api.RemoteChannel(100), self._api.worker_ids()
        self._api.remote_do(lambda: [channel.put(number) for number in range(count)], first)
        return self._api.remote_call_fetch(lambda: [channel.take() for _ in range(count)], second)

    def close(self):
        self._cluster.close()


class WorkersOverTls(Workers):
    def manager(self, count):
        from managers import LocalManager

        class Elsewhere(LocalManager):
            loopback = False  # so they join as a cluster's nodes do

        return Elsewhere(count)


class WorkersAttached(Workers):
    def __init__(self, count):
        import workers

        self._api, self._cluster = workers, contextlib.ExitStack()
        self._cluster.enter_context(named_cluster())
        workers.add_workers(count)


class WorkersOverSsh(Workers):
    def manager(self, count):
        from managers import SSHManager

        return SSHManager([("testhost", count)], ssh_config=os.environ["BENCH_SSH_CONFIG"], python=sys.executable)


class WorkersOnSlurm(Workers):
    def manager(self, count):
        from managers import SlurmManager

        return SlurmManager(count, memory="1G", time="5m")


class Pool:
    def __init__(self, count):
        import multiprocessing

        self._pool = multiprocessing.Pool(count)

    def call(self, function, argument):
        return self._pool.apply(function, (argument,))

    def calls(self, function, arguments):
        return [result.get() for result in [self._pool.apply_async(function, (each,)) for each in arguments]]

    def map(self, function, items):
        return self._pool.map(function, items)

    def through_a_queue(self, count):
        import multiprocessing

        queue = multiprocessing.Queue(100)
        producer = multiprocessing.Process(target=lambda: [queue.put(number) for number in range(count)])
        producer.start()
        taken = [queue.get() for _ in range(count)]
        producer.join()
        return taken

    def close(self):
        self._pool.close()
        self._pool.join()


class BarePipes:
    """The least that any library must do: forked processes that get pickles through pipes, and send pickles back."""

    _CALLS_AHEAD, _CHUNKS_EACH = 50, 4

    def __init__(self, count):
        import multiprocessing

        self._pipes, self._processes = [], []
        for _ in range(count):
            ours, theirs = multiprocessing.Pipe()
            self._pipes.append(ours)
            self._processes.append(multiprocessing.Process(target=self._serve, args=[theirs], daemon=True))
            self._processes[-1].start()
        self._turn = 0

    @staticmethod
    def _serve(pipe):
        for function, items in iter(pipe.recv, None):
            try:
                pipe.send(list(map(function, items)))
            except ValueError as error:
                pipe.send(error)

    def call(self, function, argument):
        self._turn += 1
        (pipe := self._pipes[self._turn % len(self._pipes)]).send((function, [argument]))
        if isinstance(answer := pipe.recv(), Exception):
            raise answer
        return answer[0]

    def calls(self, function, arguments):
        import itertools

        results, arguments = [], list(arguments)
        for start in range(0, len(arguments), self._CALLS_AHEAD):
            sent = list(zip(itertools.cycle(self._pipes), arguments[start : start + self._CALLS_AHEAD]))
            for pipe, argument in sent:
                pipe.send((function, [argument]))
            results += [pipe.recv()[0] for pipe, _ in sent]
        return results

    def map(self, function, items):
        from concurrent.futures import ThreadPoolExecutor

        def run_share(pipe, start):
            results = []
            for at in range(start, start + self._CHUNKS_EACH * size, size):
                pipe.send((function, items[at : at + size]))
                results += pipe.recv()
            return results

        size = -(-len(items) // (self._CHUNKS_EACH * len(self._pipes)))
        with ThreadPoolExecutor(len(self._pipes)) as threads:
            shares = threads.map(run_share, self._pipes, range(0, len(items), self._CHUNKS_EACH * size))
            return [result for share in shares for result in share]

    def through_a_queue(self, count):
        """As in a channel, a third process holds the items, and answers each `put` and each `take`."""
        import collections
        import multiprocessing.connection

        def hold(putter, taker):
            items, is_wanted, left = collections.deque(), False, count
            while left:
                for pipe in multiprocessing.connection.wait([putter, taker]):
                    if pipe is putter:
                        items.append(pipe.recv_bytes())
                        pipe.send_bytes(b"")
                    else:
                        is_wanted = bool(pipe.recv_bytes())
                if is_wanted and items:
                    taker.send_bytes(items.popleft())
                    is_wanted, left = False, left - 1

        (putter, far_putter), (taker, far_taker) = multiprocessing.Pipe(), multiprocessing.Pipe()
        others = [
            multiprocessing.Process(target=hold, args=[far_putter, far_taker]),
            multiprocessing.Process(target=lambda: [putter.send(n) or putter.recv_bytes() for n in range(count)]),
        ]
        for process in others:
            process.start()
        taken = [taker.send_bytes(b"?") or taker.recv() for _ in range(count)]
        for process in others:
            process.join()
        return taken

    def close(self):
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            pipe.send(None)
            process.join()


class Executor:
    def __init__(self, count):
        from concurrent.futures import ProcessPoolExecutor

        self._executor = ProcessPoolExecutor(count)

    def call(self, function, argument):
        return self._executor.submit(function, argument).result()

    def calls(self, function, arguments):
        return [future.result() for future in [self._executor.submit(function, each) for each in arguments]]

    def map(self, function, items):
        return list(self._executor.map(function, items))

    def close(self):
        self._executor.shutdown()


class Loky(Executor):
    def __init__(self, count):
        import loky

        self._executor = loky.get_reusable_executor(count)


class Dask:
    def __init__(self, count):
        _insist_on_loopback()
        import distributed

        self._cluster = self.cluster(count)
        self._client = distributed.Client(self._cluster)
        self._client.wait_for_workers(count)

    def cluster(self, count):
        from distributed import LocalCluster

        return LocalCluster(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)

    # Without pure=False, Dask would hash the arguments, and answer a repeated call from memory.
    def call(self, function, argument):
        return self._client.submit(function, argument, pure=False).result()

    def calls(self, function, arguments):
        return self._client.gather([self._client.submit(function, each, pure=False) for each in arguments])

    def map(self, function, items):
        return self._client.gather(self._client.map(function, items, pure=False))

    def close(self):
        self._client.close()
        self._cluster.close()


class DaskOnSlurm(Dask):
    def cluster(self, count):
        from dask_jobqueue import SLURMCluster

        return SLURMCluster(
            n_workers=count,
            cores=1,
            memory="1GiB",
            walltime="00:05:00",
            scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": None},
            worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
        )


class Ray:
    def __init__(self, count):
        _insist_on_loopback()
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", HOME=os.getcwd())
        with open("ray_bootstrap_config.yaml", "x") as config:  # or Ray asks the clouds' metadata servers where it is
            config.write("{}")
        import functools

        import ray

        self._ray, self._remote = ray, functools.cache(ray.remote)
        ray.init(address="local", num_cpus=count, include_dashboard=False, _node_ip_address="127.0.0.1")

    def call(self, function, argument):
        return self._ray.get(self._remote(function).remote(argument))

    def calls(self, function, arguments):
        remote = self._remote(function).remote
        return self._ray.get([remote(each) for each in arguments])

    map = calls

    def close(self):
        self._ray.shutdown()


class BareSocket:
    """The floor: a forked process that sends back what it gets, over TCP on loopback. Nothing is pickled or called."""

    def __init__(self, count):
        import socket

        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._socket, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
        for end in (self._socket, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._whole = socket.MSG_WAITALL
        if not os.fork():
            self._socket.close()
            self._serve(far)
        far.close()

    def _serve(self, far):
        while header := far.recv(8, self._whole):
            size = int.from_bytes(header)
            far.sendall(far.recv(size, self._whole) if size else header)
        os._exit(0)

    def call(self, function, argument):
        if argument is None:
            self._socket.sendall(bytes(8))
            self._socket.recv(8, self._whole)
            return None
        import numpy

        self._socket.sendall(argument.nbytes.to_bytes(8))
        self._socket.sendall(argument)
        back = numpy.empty_like(argument)
        self._socket.recv_into(back, back.nbytes, self._whole)
        return back

    def close(self):
        self._socket.close()
        os.wait()


class BareTlsSocket(BareSocket):
    """The same inside TLS, as Python's `ssl` gives it on a blocking socket."""

    def __init__(self, count):
        from managers import certificates
        from workers.net import tls

        self._server = tls.make_server(certificates.make()).context
        super().__init__(count)
        self._socket = tls.client_context().wrap_socket(self._socket)

    def _serve(self, far):
        far = self._server.wrap_socket(far, server_side=True)
        while header := far.recv(8):
            far.sendall(_filled(size, far.recv_into) if (size := int.from_bytes(header)) else header)
        os._exit(0)

    def call(self, function, argument):
        self._socket.sendall((0 if argument is None else argument.nbytes).to_bytes(8))
        if argument is None:
            self._socket.recv(8)
            return None
        self._socket.sendall(argument)
        return _filled(argument.nbytes, self._socket.recv_into).view(argument.dtype)


class SshCat:
    """The floor behind SSH: OpenSSH's own client, and `cat` at the far end. A call's bytes go both ways at once."""

    def __init__(self, count):
        import subprocess

        argv = ["ssh", "-F", os.environ["BENCH_SSH_CONFIG"], "testhost", "cat"]
        self._ssh = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def call(self, function, argument):
        if argument is None:
            self._ssh.stdin.write(b"!")
            self._ssh.stdout.read(1)
            return None
        import threading

        threading.Thread(target=self._ssh.stdin.write, args=[argument]).start()
        return _filled(argument.nbytes, self._ssh.stdout.readinto).view(argument.dtype)

    def close(self):
        self._ssh.communicate()


def _filled(size, read_into):
    import numpy

    rest = memoryview(whole := numpy.empty(size, numpy.uint8))
    while rest:
        if not (count := read_into(rest)):
            raise SystemExit("the other end has gone")
        rest = rest[count:]
    return whole


def _insist_on_loopback():
    from benchmarks.network import loopback_only

    if not loopback_only():
        raise SystemExit(
            "Dask and Ray look up outside addresses, so they run only where there is nothing but loopback."
        )


ADAPTERS = {
    "workers": Workers,
    "tls": WorkersOverTls,
    "ssh": WorkersOverSsh,
    "attached": WorkersAttached,
    "pool": Pool,
    "pipes": BarePipes,
    "executor": Executor,
    "loky": Loky,
    "dask": Dask,
    "ray": Ray,
    "socket": BareSocket,
    "tls-socket": BareTlsSocket,
    "cat": SshCat,
}
SLURM_ADAPTERS = {"workers": WorkersOnSlurm, "dask": DaskOnSlurm}

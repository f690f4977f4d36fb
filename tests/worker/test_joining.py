"""The handshake's guards and the gate's limits, against a real driver on loopback."""

import contextlib
import os
import socket
import ssl
import subprocess
import sys
import threading

import psutil
import pytest

from managers import ExternalManager, LocalManager, certificates
from tests.support import run_script, wait_until
from workers import ANY, Cluster, LaunchError, add_workers, pimap, pmap, remote_call, remote_call_fetch, worker_ids
from workers.coordinator.admission import MAX_HANDSHAKES
from workers.net import tls
from workers.protocol import handshake
from workers.version import VERSION

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def door():
    with Cluster(listen="127.0.0.1"):
        manager = ExternalManager()
        add_workers(manager)
        yield manager


def run_worker(address, cookie, patch=""):
    code = f"import workers, workers.protocol.handshake as h; {patch}; workers.start_worker({address!r})".replace(
        "; ;", ";"
    )
    return subprocess.run([sys.executable, "-c", code], input=cookie, capture_output=True, text=True, timeout=60)


def connect(address):
    return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=30)


def is_dropped(sock):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while sock.recv(4096):
            pass
    return True


def after_preambles(sock):
    sock.sendall(handshake.WorkerSide("", None).preamble())
    sock.recv(handshake.PREAMBLE.size, socket.MSG_WAITALL)
    return sock


@pytest.mark.parametrize(
    ("cookie", "patch", "words"),
    [
        ("not the cookie", "", ["wrong cookie"]),
        (None, "h.PROTOCOL = 99", ["protocol versions differ", "driver speaks 1", "worker 99"]),
        (None, "h.VERSION = '0.0.7'", ["hpc-workers versions differ", f"driver has {VERSION}", "worker 0.0.7"]),
        (
            None,
            "h.Versions.here = lambda: h.Versions(h.VERSION, '3.99')",
            ["Python versions differ", f"driver runs {PYTHON}", "worker 3.99", "packages='same'"],
        ),
    ],
)
def test_each_refusal_is_named_on_both_sides(door, capsys, cookie, patch, words):
    worker = run_worker(door.address, cookie or door.cookie, patch)
    told = []
    wait_until(lambda: told.append(capsys.readouterr().err) or "refused a worker" in "".join(told))
    assert worker.returncode != 0 and worker_ids() == []
    for text in (worker.stderr, "".join(told)):
        assert all(word in text for word in words) and door.cookie not in text, text


def test_a_worker_refuses_a_driver_that_cannot_prove_the_cookie():
    def impostor():
        with listener.accept()[0] as sock:
            sock.recv(handshake.PREAMBLE.size, socket.MSG_WAITALL)
            sock.sendall(handshake.DriverSide().preamble())
            with tls.make_server(certificates.make()).context.wrap_socket(sock, server_side=True) as secured:
                heard.append(secured.recv(4096))
                secured.sendall(handshake._message(os.urandom(32), *handshake.Versions.here()))
                is_dropped(secured)

    heard = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=impostor)
        thread.start()
        worker = run_worker(f"127.0.0.1:{listener.getsockname()[1]}", "the real cookie")
        thread.join()
    assert "could not prove" in worker.stderr and b"the real cookie" not in heard[0]


def test_the_port_speaks_only_tls_1_3(door):
    with tls.client_context().wrap_socket(after_preambles(connect(door.address))) as secured:
        assert secured.version() == "TLSv1.3"
    old = tls.client_context()
    old.minimum_version = old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(OSError), after_preambles(connect(door.address)) as sock:
        old.wrap_socket(sock)


def test_the_plain_loopback_port_takes_only_local_cookies(door):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    before = listening()
    add_workers(1)
    [plain] = listening() - before
    assert plain.ip == "127.0.0.1"
    assert "wrong cookie" in run_worker(f"local:{plain.port}", door.cookie).stderr


@pytest.mark.slow
def test_bad_connections_are_dropped_while_a_map_carries_on(door):
    add_workers(1)
    results = pimap(abs, range(10**9), batch_size=10)
    with contextlib.ExitStack() as sockets:
        junk, flood, huge = (sockets.enter_context(connect(door.address)) for _ in range(3))
        junk.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a lost browser\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            after_preambles(flood).sendall(bytes(1 << 20))
        huge = sockets.enter_context(tls.client_context().wrap_socket(after_preambles(huge)))
        huge.sendall(handshake.LENGTH.pack(2**32 - 1))
        assert all(map(is_dropped, (junk, flood, huge)))

        before = psutil.Process().num_fds()
        silent = [sockets.enter_context(connect(door.address)) for _ in range(MAX_HANDSHAKES + 50)]
        assert [next(results) for _ in range(1000)] == list(range(1000))
        assert psutil.Process().num_fds() - before <= len(silent) + MAX_HANDSHAKES + 2
        with after_preambles(connect(door.address)) as honest, tls.client_context().wrap_socket(honest) as secured:
            assert secured.version()  # the oldest silent ones made way
        assert all(map(is_dropped, silent))
    assert next(results) == 1000
    results.close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"python": "/no/such/python"}, ["/no/such/python"]),
        ({"cwd": "/no/such/folder"}, ["/no/such/folder"]),
        ({"setup": ["echo before", "ls /no/such/file", "true"]}, ["ls /no/such/file", "No such file", "Command:"]),
        ({"python": "/bin/true"}, ["before its workers connected"]),
    ],
)
def test_local_launch_failures_are_explained(cluster, options, words):
    with pytest.raises(LaunchError) as caught:
        add_workers(LocalManager(2, **options))
    assert all(word in str(caught.value) for word in words), caught.value
    assert pmap(abs, [-1]) == [1]  # no worker was ever added


@pytest.mark.parametrize("limit", [{"timeout": 0.5}, {"connect_timeout": 0.5}])
def test_a_launch_that_takes_too_long_is_cancelled(cluster, limit):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(LaunchError, match=r"0\.5 s"):
        add_workers(LocalManager(1, setup="sleep 1000"), **limit)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_job_with_no_time_left_is_a_failed_launch(cluster):
    with pytest.raises(LaunchError, match="less time left than warn_before"):
        add_workers(LocalManager(1, time="60s", warn_before="59s", setup="sleep 1"))


def test_work_that_waits_for_a_worker_started_by_hand_says_so(door, capsys):
    remote_call(abs, ANY, 1)
    wait_until(lambda: door.command in capsys.readouterr().err)


@pytest.mark.parametrize(("name", "source"), [("managers", "workers.add_workers(1)"), ("workers", "import managers")])
def test_a_users_file_that_hides_a_package_is_named(tmp_path, name, source):
    (tmp_path / f"{name}.py").touch()
    printed = run_script(tmp_path, f"import workers; {source}", check=False).stderr
    assert f"{name}.py" in printed and f"hides the `{name}` package" in printed


def test_waiting_for_a_group(cluster, tmp_path):
    group = add_workers(LocalManager(2, setup=f"until test -e '{tmp_path}/go'; do sleep 0.05; done"), min_workers=0)
    with pytest.raises(TimeoutError, match="0 of 2"):
        group.wait(timeout=0.1)
    with pytest.raises(LaunchError, match="only 2 of the 3"):
        group.wait(3)
    (tmp_path / "go").touch()
    assert list(group.wait()) == [2, 3]
    group.close()
    assert worker_ids() == []


def test_bad_requests_are_refused_before_anything_starts(cluster):
    with pytest.raises(TypeError, match="Did you mean 'cpus'"):
        LocalManager(2, cpu=1)
    with pytest.raises(ValueError, match="at least 1"):
        add_workers(0)
    with pytest.raises(ValueError, match="min_workers"):
        add_workers(2, min_workers=3)
    with pytest.raises(TypeError, match="list of SSH hosts"):
        add_workers("4")
    with pytest.raises(ValueError, match="liveness"):
        Cluster(liveness=0)


@pytest.mark.parametrize(
    ("options", "threads"),
    [({"cpus": 2}, "2 2 2"), ({}, "8 8 8"), ({"cpus": 2, "env": {"OMP_NUM_THREADS": 3}}, "3 8 3")],
)
def test_cpus_beat_the_threads_that_the_script_was_given(cluster, monkeypatch, options, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setenv("MKL_NUM_THREADS", "8")
    group = add_workers(LocalManager(1, **options))
    assert (
        remote_call_fetch(os.path.expandvars, group, "$OMP_NUM_THREADS $MKL_NUM_THREADS $POLARS_MAX_THREADS") == threads
    )


def test_workers_get_their_folder_variables_threads_and_gpus(cluster, tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    env = {"MKL_NUM_THREADS": 5, "CUDA_VISIBLE_DEVICES": "4,5,6,7", "ODD": "a 'b' $c"}
    group = add_workers(LocalManager(2, cwd=tmp_path, cpus=3, gpus=2, env=env))
    seen = [remote_call_fetch(lambda: dict(os.environ, cwd=os.getcwd()), worker) for worker in group]
    assert {one["CUDA_VISIBLE_DEVICES"] for one in seen} == {"4,5", "6,7"}
    expected = {"cwd": str(tmp_path), "ODD": "a 'b' $c", "OPENBLAS_NUM_THREADS": "3", "MKL_NUM_THREADS": "5"}
    assert seen[0].items() >= expected.items()
    with pytest.raises(LaunchError, match="too few GPUs"):
        add_workers(LocalManager(2, gpus=1, env={"CUDA_VISIBLE_DEVICES": "0"}))

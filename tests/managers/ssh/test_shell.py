"""The Shell behind SSH, over both transports."""

import hashlib
import os
import queue
import random
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from managers import ManagerError, Request
from managers.shell import OUTPUT_LIMIT, LoginLost, open_shell
from tests.support import alive, require, wait_until

both_transports = pytest.mark.parametrize("ssh_command", [None, "ssh"], ids=["asyncssh", "openssh"])


@pytest.fixture(scope="module", params=[None, "ssh"], ids=["asyncssh", "openssh"])
def shell(request, sshd):
    with closing(open_shell("shell-tests", config=sshd.config, ssh_command=request.param)) as shell:
        yield shell


def listen(shell, *, loopback=True):
    arrivals = queue.Queue()
    request = Request(f"test-{os.urandom(4).hex()}", (), "", listen=pytest.fail, accept=arrivals.put)
    return shell.address(request, loopback=loopback), arrivals


def connect(address, arrivals):
    host, _, port = address.rpartition(":")
    far = socket.create_connection((host.strip("[]"), int(port)), 20)
    near = arrivals.get(timeout=20)
    near.settimeout(20)
    return far, near


def test_text_reaches_a_command_unchanged(shell):
    awkward = "a 'b' \"c\" $HOME `id` ! * \\ \n é"
    script = 'printf "%s|%s|%s|" "$1" "$GIVEN" "${USER-unset}"; cat; echo oops >&2; exit 3'
    done = shell.run(["sh", "-c", script, "-", awkward], stdin=awkward, env={"GIVEN": awkward, "USER": None})
    assert (done.code, done.stdout, done.stderr) == (3, f"{awkward}|{awkward}|unset|{awkward}", "oops\n")
    assert "SSH_CONNECTION" in shell.environment()


def test_missing_and_slow_commands(shell):
    assert shell.run(["no-such-program"]).code == 127
    with pytest.raises(ManagerError, match="no-such-program"):
        shell.start(["no-such-program"])
    late = shell.run(["sh", "-c", "echo $$; exec sleep 60"], timeout=1)
    assert late.code is None
    assert not alive(int(late.stdout))


def test_output_is_pushed_and_only_its_end_is_kept(shell):
    process = shell.start(["sh", "-c", "cat; head -c 3000000 /dev/zero; echo last >&2; exit 5"], stdin="x" * 400_000)
    assert wait_until(process.poll) == 5
    assert len(process.output()) == OUTPUT_LIMIT
    assert process.output().endswith("last\n")


def test_stop_ends_a_stubborn_group(shell):
    process = shell.start(["sh", "-c", "trap '' TERM; sleep 60 & echo $!; wait"])
    child = int(wait_until(process.output))
    process.stop(0.1)
    assert process.poll() == -9
    wait_until(lambda: not alive(child))


def test_streams_are_intact_both_ways_at_once_and_end_after_their_data(shell):
    data = random.Random(0).randbytes(8_000_001)
    far, near = connect(*listen(shell))

    def digest(end):
        with end.makefile("rb") as file:
            return hashlib.sha256(file.read(len(data))).digest()

    with far, near, ThreadPoolExecutor(4) as threads:
        sent = [threads.submit(end.sendall, data) for end in (far, near)]
        assert list(threads.map(digest, (far, near))) == [hashlib.sha256(data).digest()] * 2
        assert [future.result() for future in sent] == [None, None]
        far.sendall(b"bye")
        far.close()
        with near.makefile("rb") as file:
            assert file.read() == b"bye"


def test_a_stalled_stream_is_bounded_and_holds_up_no_other(shell):
    listener = listen(shell)
    (stalled, unread), (far, near) = connect(*listener), connect(*listener)
    with stalled, unread, far, near:
        stalled.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(64):
                stalled.sendall(bytes(1 << 20))
        far.sendall(b"ping")
        assert near.recv(4) == b"ping"


def test_the_address_lists_the_far_interfaces(shell):
    address, arrivals = listen(shell, loopback=False)
    up = [
        entry
        for name, entries in psutil.net_if_addrs().items()
        if psutil.net_if_stats()[name].isup
        for entry in entries
    ]
    expected = {
        entry.address for entry in up if entry.family == socket.AF_INET and not entry.address.startswith("127.")
    }
    listed = {entry.rpartition(":")[0] for entry in address.split(",") if not entry.startswith("[")}
    assert listed == expected or (not expected and listed <= {"127.0.0.1"})
    for end in connect("127.0.0.1:" + address.rpartition(":")[2], arrivals):
        end.close()


def test_dial(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with shell.dial("127.0.0.1", port, 20) as near, server.accept()[0] as far:
            far.sendall(b"hello")
            assert near.recv(5) == b"hello"
    with pytest.raises(OSError, match="refused"):
        shell.dial("127.0.0.1", port, 20)


def test_shells_share_one_login_which_ends_with_the_last(start_sshd):
    sshd = start_sshd()
    with ThreadPoolExecutor(6) as threads:
        first, *others = threads.map(lambda _: open_shell(sshd.host, config=sshd.config), range(6))
        assert {done.code for done in threads.map(lambda shell: shell.run(["sleep", "0.1"]), others)} == {0}
    for shell in others * 2:
        shell.close()
    assert first.run(["true"]).code == 0
    assert sshd.logins() == 1
    first.close()
    wait_until(lambda: not sshd.sessions())


@both_transports
@pytest.mark.parametrize("victim", ["sshd", "relay"])
def test_a_lost_login_runs_its_guards_and_stops_its_processes(start_sshd, tmp_path, ssh_command, victim):
    sshd = start_sshd()
    with closing(open_shell(sshd.host, config=sshd.config, ssh_command=ssh_command)) as shell:
        shell.guard(["touch", str(tmp_path / "called off")])()
        shell.guard(["sh", "-c", 'echo "$WORD" >"$0"', str(tmp_path / "guarded")], env={"WORD": "ran"})
        process = shell.start(["sleep", "60"])
        sshd.drop_logins() if victim == "sshd" else psutil.Process(process.pid).parent().kill()
        with pytest.raises(LoginLost, match="login to testhost was lost"):
            shell.run(["sleep", "60"])
        with pytest.raises(LoginLost):
            process.poll()
        wait_until(lambda: (tmp_path / "guarded").exists() and not alive(process.pid))
        assert not (tmp_path / "called off").exists()
        with closing(open_shell(sshd.host, config=sshd.config, ssh_command=ssh_command)) as again:
            assert again.run(["true"]).code == 0


def test_a_frozen_far_side_is_noticed(start_sshd, monkeypatch):
    monkeypatch.setenv("WORKERS_SSH_SILENCE", "1")
    sshd = start_sshd()
    with closing(open_shell(sshd.host, config=sshd.config)) as shell:
        for process in sshd.descendants():
            if process.name().startswith("sshd"):
                process.suspend()
        with pytest.raises(LoginLost, match="nothing came from it for 1 s"):
            shell.run(["true"])


def test_a_link_that_goes_silent_is_given_up_by_both_ends(start_sshd, tmp_path, monkeypatch):
    require(os.geteuid() == 0 and shutil.which("nft"), "needs root, iproute2 and nftables, for a network namespace")
    monkeypatch.setenv("WORKERS_SSH_SILENCE", "2")
    sshd = start_sshd(prefix=["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"])
    inside = ["nsenter", "--net", "--target", str(sshd.process.pid)]
    with closing(open_shell(sshd.host, config=sshd.config, ssh_command=[*inside, "ssh"])) as shell:
        shell.guard(["touch", str(tmp_path / "guarded")])
        process = shell.start(["sleep", "60"])
        drop_all = "add table ip cut; add chain ip cut input { type filter hook input priority 0; policy drop; }"
        subprocess.run([*inside, "nft", drop_all], check=True)
        with pytest.raises(LoginLost, match="nothing came from it"):
            shell.run(["true"])
        wait_until(lambda: (tmp_path / "guarded").exists() and not alive(process.pid))

"""A login with a lease breaks, and is made again."""

import contextlib
import hashlib
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from managers import ManagerError, certificates
from managers.shell import LoginLost, open_shell
from tests.managers.ssh.test_logins import old_python
from tests.managers.ssh.test_manager import listening
from tests.managers.ssh.test_shell import both_transports, connect, listen
from tests.support import alive, require, wait_until, write_script


@pytest.fixture
def notices():
    return []


@pytest.fixture
def hold(notices):
    """Opens a shell with a lease. Each relay must have ended by the end of the test."""
    shells, relays = [], []

    def hold(sshd, lease=60, **options):
        shells.append(open_shell(sshd.host, **{"config": sshd.config, **options}, lease=lease, notify=notices.append))
        relays.append(relay_of(shells[-1]))
        return shells[-1]

    yield hold
    for shell in shells:
        shell.close()
    wait_until(lambda: not any(alive(relay.pid) for relay in relays))


def relay_of(shell):
    return psutil.Process(int(shell.run(["sh", "-c", "echo $PPID"]).stdout))


def went_and_came_back(notices, times=1):
    wait_until(lambda: len(notices) >= 2 * times)
    return [("is down" in line, "is back" in line) for line in notices] == [(True, False), (False, True)] * times


@contextlib.contextmanager
def refusing(sshd):
    keys = sshd.key.with_suffix(".pub")
    hidden = keys.rename(keys.with_suffix(".hidden"))
    try:
        yield
    finally:
        hidden.rename(keys)


@both_transports
def test_streams_are_intact_through_resets(start_sshd, hold, notices, tmp_path, ssh_command):
    (tmp_path / "python3").symlink_to(old_python())
    sshd = start_sshd(env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    far, near = connect(*listen(hold(sshd, ssh_command=ssh_command)))
    piece = 10_000_001
    data = random.Random(0).randbytes(4 * piece)

    def digest(end):
        whole = hashlib.sha256()
        with end.makefile("rb") as file:
            for number in range(4):
                whole.update(file.read(piece))
                if end is near and number < 3:
                    sshd.drop_logins()
        return whole.digest()

    with far, near, ThreadPoolExecutor(4) as threads:
        sent = [threads.submit(end.sendall, data) for end in (far, near)]
        assert list(threads.map(digest, (far, near))) == [hashlib.sha256(data).digest()] * 2
        assert [future.result() for future in sent] == [None, None]
    assert went_and_came_back(notices, times=3)


@both_transports
def test_commands_and_their_output_wait_out_a_silence(campus, hold, notices, tmp_path, ssh_command):
    way, sshd = campus.login_node()
    shell = hold(sshd, ssh_command=ssh_command)
    shell.guard(["touch", str(tmp_path / "guarded")])
    talker = shell.start(["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; seq 100000', str(tmp_path / "go")])
    way.cut()
    way.change_address()
    (tmp_path / "go").touch()
    with ThreadPoolExecutor(1) as thread:
        once = thread.submit(shell.run, ["sh", "-c", 'echo ran >>"$0"; cat "$0"', str(tmp_path / "runs")])
        wait_until(lambda: notices)
        assert shell.is_cut_off()
        way.mend()
        assert once.result(30).stdout == "ran\n"
    wait_until(lambda: talker.poll() == 0)
    assert talker.output().split() == [str(number) for number in range(1, 100001)]
    assert went_and_came_back(notices)
    wait_until(lambda: not shell.is_cut_off())
    assert not (tmp_path / "guarded").exists()


def test_a_connection_that_comes_back_to_life_needs_no_new_login(campus, hold, notices):
    way, sshd = campus.login_node()
    shell = hold(sshd)
    with refusing(sshd):
        way.cut()
        wait_until(lambda: notices)
        way.mend()
        assert shell.run(["true"]).code == 0
    assert sshd.logins() == 1


def test_little_is_kept_for_a_login_that_is_down(campus, hold):
    way, sshd = campus.login_node()
    shell = hold(sshd)
    relay = relay_of(shell)
    flood = shell.start(["yes"])
    way.cut()
    before = relay.memory_info().rss
    wait_until(lambda: shell.is_cut_off() and relay.cpu_percent(0.5) < 5)
    assert relay.memory_info().rss - before < 32 << 20
    way.mend()
    flood.stop()


@both_transports
def test_a_login_that_lands_on_another_node_reaches_the_relay(campus, hold, notices, tmp_path, ssh_command):
    (first_way, first), (second_way, second) = campus.login_node(), campus.login_node()
    campus.join(first_way, second_way)
    (config := tmp_path / "config").write_text(first.config.read_text())
    shell = hold(first, config=config, ssh_command=ssh_command)
    relay = relay_of(shell)

    def only_on_loopback():
        sockets = subprocess.check_output([*first_way.node.prefix, "ss", "-Hltnp"], text=True).splitlines()
        return {line.split()[3].rpartition(":")[0] for line in sockets if f"pid={relay.pid}," in line} == {"127.0.0.1"}

    assert only_on_loopback()
    config.write_text(second.config.read_text())
    first_way.cut()
    assert shell.run(["hostname"]).stdout == "login0\n"
    assert second.logins() >= 1
    assert went_and_came_back(notices)
    wait_until(only_on_loopback)


def test_a_relay_that_cannot_be_reached_from_the_other_node_is_named(campus, hold, tmp_path):
    (_, first), (_, second) = campus.login_node(), campus.login_node()
    (config := tmp_path / "config").write_text(first.config.read_text())
    shell = hold(first, config=config, lease=5)
    config.write_text(second.config.read_text())
    first.drop_logins()
    with pytest.raises(LoginLost, match="landed on login1, and could not reach the relay on login0"):
        shell.run(["true"])


@both_transports
@pytest.mark.parametrize("bridged", [False, True], ids=["first login", "later login"])
def test_both_ends_give_up_when_the_lease_ends(campus, hold, notices, tmp_path, ssh_command, bridged):
    way, sshd = campus.login_node()
    shell = hold(sshd, lease=4, ssh_command=ssh_command)
    if bridged:
        sshd.drop_logins()
    shell.guard(["touch", str(tmp_path / "guarded")])
    process = shell.start(["sleep", "60"])
    way.cut()
    with pytest.raises(LoginLost, match="not back within the lease of 4 s"):
        shell.run(["true"])
    assert not shell.is_cut_off()
    wait_until(lambda: (tmp_path / "guarded").exists() and not alive(process.pid))


def test_a_relay_that_has_died_is_not_waited_for(start_sshd, hold):
    shell = hold(start_sshd(), lease=3600)
    relay_of(shell).kill()
    with pytest.raises(LoginLost, match=r"its relay on .* has ended"):
        shell.run(["true"])


def test_the_longest_lease_holds_and_a_use_with_none_does_not_wait(campus, hold, notices):
    way, sshd = campus.login_node()
    with closing(open_shell(sshd.host, config=sshd.config)) as hasty:
        patient, _ = hold(sshd), hold(sshd, lease=1)
        way.cut()
        with pytest.raises(ManagerError, match="login to testhost is down") as caught:
            hasty.run(["true"])
        assert not isinstance(caught.value, LoginLost)
        way.mend()
        assert (patient.run(["true"]).code, hasty.run(["true"]).code) == (0, 0)
    assert went_and_came_back(notices)


def test_closing_during_an_outage_ends_waits_and_later_the_relay(campus, hold, notices):
    way, sshd = campus.login_node()
    shell = hold(sshd, lease=3600)
    process = shell.start(["sleep", "600"])
    way.cut()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(shell.run, ["true"])
        wait_until(lambda: notices)
        shell.close()
        assert isinstance(waiting.exception(20), ManagerError)
    assert alive(process.pid)
    way.mend()
    wait_until(lambda: not alive(process.pid))


@both_transports
@pytest.mark.parametrize("when", ["connected", "bridged", "cut off"])
def test_a_killed_driver_gets_no_lease(campus, tmp_path, ssh_command, when):
    way, sshd = campus.login_node()
    source = f"""
        import sys
        from managers.shell import open_shell

        options = dict(config={str(sshd.config)!r}, ssh_command={ssh_command!r}, lease=3600)
        shells = [open_shell(host, notify=lambda line: print(line, flush=True), **options) for host in "ab"]
        print(*(shell.start(["sleep", "600"]).pid for shell in shells), flush=True)
        sys.stdin.read()
    """
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, write_script(tmp_path, source)], stdin=pipe, stdout=pipe) as driver:
        try:
            sleepers = [int(pid) for pid in driver.stdout.readline().split()]
            if when == "bridged":
                sshd.drop_logins()
                assert sum(b"is back" in driver.stdout.readline() for _ in range(4)) == 2
            elif when == "cut off":
                way.cut()
                assert b"is down" in driver.stdout.readline()
            left_behind = [child.pid for child in psutil.Process(driver.pid).children()]
        finally:
            driver.kill()
    if when == "cut off":
        way.mend()
    assert len(sleepers) == 2
    wait_until(lambda: not any(map(alive, sleepers + left_behind)))


@pytest.fixture
def open_master():
    with contextlib.ExitStack() as masters:

        def open_master(sshd, config, path):
            """As a user does, with a key that stands for a second factor."""
            master = masters.enter_context(subprocess.Popen(["ssh", "-F", config, "-i", sshd.key, "-N", sshd.host]))
            masters.callback(master.kill)
            wait_until(lambda: list(path.iterdir()))

        yield open_master


@pytest.mark.parametrize("fault", ["reset", "new address"])
def test_a_second_factor_is_asked_for_and_waited_for(campus, open_master, hold, notices, tmp_path_factory, fault):
    (way, sshd), path = campus.login_node(), tmp_path_factory.mktemp("c")
    config = sshd.write_config("ControlMaster auto", f"ControlPath {path}/%p", identity="none")
    open_master(sshd, config, path)
    shell = hold(sshd, config=config)
    sshd.drop_logins() if fault == "reset" else way.change_address()
    wait_until(lambda: len(notices) == 2)
    assert "needs your password or second factor" in notices[1]
    assert ("-O exit" in notices[1]) == (fault == "new address")
    subprocess.run(["ssh", "-F", config, "-O", "exit", sshd.host], capture_output=True)
    wait_until(lambda: not list(path.iterdir()))
    open_master(sshd, config, path)
    assert shell.run(["true"]).code == 0
    assert sshd.logins() == 2
    wait_until(lambda: len(notices) == 3 and "is back" in notices[2], what=notices)
    shell.close()


def test_a_master_that_has_gone_silent_is_bypassed(campus, open_master, hold, notices, tmp_path_factory):
    (way, sshd), path = campus.login_node(), tmp_path_factory.mktemp("c")
    config = sshd.write_config("ControlMaster auto", f"ControlPath {path}/%p")
    open_master(sshd, config, path)
    shell = hold(sshd, config=config)
    way.change_address()
    assert shell.run(["true"]).code == 0
    assert went_and_came_back(notices)


def test_a_refused_key_is_reported(start_sshd, hold, notices):
    sshd = start_sshd()
    shell = hold(sshd)
    with refusing(sshd):
        sshd.drop_logins()
        wait_until(lambda: len(notices) == 2)
    assert "ssh-add" in notices[1]
    assert shell.run(["true"]).code == 0


def test_a_python_without_tls_is_said_not_to_resume(start_sshd, hold, notices, tmp_path):
    hide = 'import sys; sys.modules[\\"ssl\\"] = None;'
    (tmp_path / "python3").write_text(f'#!/bin/sh\nexec {sys.executable} "$1" "{hide}$2"\n')
    (tmp_path / "python3").chmod(0o755)
    sshd = start_sshd(env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    shell = hold(sshd)
    assert "cannot be resumed" in notices[0]
    sshd.drop_logins()
    with pytest.raises(LoginLost):
        shell.run(["true"])


KNOCK = """
import os, socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
if sys.argv[2] == "another key":
    context.load_cert_chain(sys.argv[3])
"".encode("idna")
os.setuid(65534)
try:
    door = socket.create_connection(("127.0.0.1", int(sys.argv[1])), 20)
    door = door if sys.argv[2] == "no TLS" else context.wrap_socket(door)
    door.sendall(bytes([255] * 8))
    while door.recv(100):
        pass
except (ConnectionError, ssl.SSLError):
    pass
"""


def test_only_the_owner_reaches_a_waiting_relay(start_sshd, hold, notices, tmp_path):
    require(os.geteuid() == 0, "acting as a second user needs root")
    sshd = start_sshd()
    shell = hold(sshd)
    relay = relay_of(shell)
    (port,) = {address.port for address in listening(relay)}
    (tmp_path / "key").write_bytes(certificates.make(locked=False)[0])
    with contextlib.ExitStack() as idlers:
        with refusing(sshd):
            sshd.drop_logins()
            wait_until(lambda: notices)
            for credential in ("no TLS", "no key", "another key"):  # Each says goodbye, which would end the relay.
                subprocess.run([sys.executable, "-c", KNOCK, str(port), credential, tmp_path / "key"], check=True)
            first, *_ = [idlers.enter_context(socket.create_connection(("127.0.0.1", port), 5)) for _ in range(100)]
            assert first.recv(1) == b""
        assert relay_of(shell) == relay

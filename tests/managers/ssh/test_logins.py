"""Making a login: host keys, the user's configuration, odd far sides, and the choice between asyncssh and OpenSSH."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from managers import ManagerError
from managers.shell import open_shell
from tests.fixtures.sshd import free_port, make_key
from tests.managers.ssh.test_shell import connect, listen
from tests.support import wait_until


@pytest.fixture
def no_openssh(monkeypatch, tmp_path):
    """Call it to leave asyncssh on its own."""
    return lambda: monkeypatch.setenv("PATH", str(tmp_path / "empty"))


@pytest.fixture(params=["asyncssh alone", "openssh"])
def log_in(request, no_openssh):
    def log_in(config, host="testhost"):
        if request.param == "asyncssh alone":
            no_openssh()
        return transport_used(host, config=config, ssh_command="ssh" if request.param == "openssh" else None)

    return log_in


def transport_used(host, **options):
    def ssh_programs():
        return {child.pid for child in psutil.Process().children() if child.name() == "ssh"}

    before = ssh_programs()
    with closing(open_shell(host, **options)) as shell:
        assert shell.run(["echo", "in"]).stdout == "in\n"
        return "openssh" if ssh_programs() - before else "asyncssh"


def wrong_known_hosts(sshd, folder):
    (folder / "known").write_text(f"[127.0.0.1]:{sshd.port} {make_key(folder / 'impostor')}")
    return f"UserKnownHostsFile {folder}/known"


def test_a_plain_configuration_uses_asyncssh(sshd):
    assert transport_used(sshd.host, config=sshd.config) == "asyncssh"


@pytest.mark.parametrize("known_hosts", ["none", "/nonexistent"])
def test_an_unknown_host_key_is_refused(sshd, log_in, known_hosts):
    with pytest.raises(ManagerError, match=r"(?s)host key is unknown.*Run `ssh -F .* testhost` once"):
        log_in(sshd.write_config(f"UserKnownHostsFile {known_hosts}"))


@pytest.mark.parametrize("line", ["LogLevel QUIET", "StrictHostKeyChecking no"])
def test_a_changed_host_key_is_refused(sshd, log_in, tmp_path, line):
    before = sshd.logins()
    with pytest.raises(ManagerError, match=r"(?s)host key has changed.*ssh-keygen -R"):
        log_in(sshd.write_config(line, wrong_known_hosts(sshd, tmp_path)))
    assert sshd.logins() == before


def test_accept_new_records_the_key(sshd, tmp_path):
    config = sshd.write_config("StrictHostKeyChecking accept-new", f"UserKnownHostsFile {tmp_path}/known")
    assert transport_used(sshd.host, config=config) == "openssh"
    assert "ssh-ed25519" in (tmp_path / "known").read_text()


def test_no_password_or_passphrase_is_asked_for(start_sshd, log_in, tmp_path, monkeypatch):
    sshd = start_sshd("PasswordAuthentication yes")
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-N", "a passphrase", "-f", sshd.key], check=True)
    (tmp_path / "askpass").write_text(f"#!/bin/sh\n: >{tmp_path}/asked\n")
    (tmp_path / "askpass").chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "askpass"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    with pytest.raises(ManagerError, match=r"(?s)accepted none of your keys.*ssh-add.*ControlMaster"):
        log_in(sshd.config)
    assert not (tmp_path / "asked").exists()


def test_a_closed_port_and_a_silent_one(sshd, log_in):
    with pytest.raises(ManagerError, match="cannot be reached"):
        log_in(sshd.config, f"testhost:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ManagerError, match="did not answer in time"):
        log_in(sshd.write_config("ConnectTimeout 1"), f"testhost:{silent.getsockname()[1]}")


def test_a_key_in_the_agent(sshd, log_in, tmp_path_factory):
    path = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(path.exists)
            subprocess.run(["ssh-add", "-q", sshd.key], env={**os.environ, "SSH_AUTH_SOCK": str(path)}, check=True)
            make_key(path.with_name("unauthorized"))
            assert log_in(sshd.write_config(f"IdentityAgent {path}", identity=path.with_name("unauthorized")))
        finally:
            agent.terminate()


def test_proxy_jump_checks_the_jump_host_too(sshd, start_sshd, log_in):
    jump = start_sshd("AllowTcpForwarding yes")

    def config(known_hosts):
        gate = ["Host gate", f"Port {jump.port}", f"IdentityFile {jump.key}", f"UserKnownHostsFile {known_hosts}"]
        return sshd.write_config(*gate, "Host testhost", "ProxyJump gate")

    with pytest.raises(ManagerError, match="host key is unknown"):
        log_in(config("none"))
    log_in(config(jump.known_hosts))
    assert jump.logins() == 1


def test_openssh_takes_over_where_asyncssh_differs(sshd):
    assert transport_used(sshd.host, config=sshd.write_config("IdentityFile /nonexistent")) == "openssh"


def test_a_match_that_runs_a_command_is_followed(sshd):
    """Before 2.26, asyncssh leaves the %n in it, and OpenSSH takes over."""
    config = sshd.write_config('Match exec "test %n = testhost"', f"Port {sshd.port}", "Host *", f"Port {free_port()}")
    with closing(open_shell(sshd.host, config=config)) as shell:
        assert shell.run(["echo", "in"]).stdout == "in\n"


def test_a_comment_after_a_value_is_no_obstacle(sshd):
    """Before 2.25, asyncssh cannot read it, and OpenSSH takes over."""
    config = sshd.write_config(f"Port {sshd.port} # a comment")
    with closing(open_shell(sshd.host, config=config)) as shell:
        assert shell.run(["echo", "in"]).stdout == "in\n"


def test_an_open_master_connection_is_reused_and_left_open(start_sshd, tmp_path_factory):
    sshd, path = start_sshd(), tmp_path_factory.mktemp("c") / "s"
    config = sshd.write_config("ControlMaster auto", f"ControlPath {path}")
    with subprocess.Popen(["ssh", "-F", config, "-N", sshd.host]) as master:
        try:
            wait_until(path.exists)
            sshd.key.unlink()  # As after a second factor: no new login can be made.
            assert transport_used(sshd.host, config=config) == "openssh"
            assert (sshd.logins(), master.poll()) == (1, None)
        finally:
            master.kill()  # ssh misses a SIGTERM that comes just before it waits


def test_many_logins_stay_within_max_startups(start_sshd):
    sshd = start_sshd("MaxStartups 10")
    with ThreadPoolExecutor(20) as threads:
        list(threads.map(lambda n: open_shell(f"host{n}", config=sshd.config).close(), range(20)))
    assert sshd.logins() == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ssh_command": "/nonexistent/ssh"}, "'/nonexistent/ssh' cannot be run"),
        ({"ssh_command": ""}, "ssh_command is empty"),
        ({"config": "/nonexistent"}, "no ssh_config file at /nonexistent"),
    ],
)
def test_bad_options(sshd, options, message):
    with pytest.raises(ManagerError, match=message):
        open_shell(sshd.host, **{"config": sshd.config, **options})


def test_a_bad_configuration_is_quoted(sshd):
    with pytest.raises(ManagerError, match="Bad configuration option: prot"):
        open_shell(sshd.host, config=sshd.write_config("Prot 22"))


def test_a_login_that_ends_at_once_is_quoted(start_sshd, log_in):
    sshd = start_sshd("ForceCommand echo Down for maintenance; exit 1")
    with pytest.raises(ManagerError, match=r"(?s)ended before it was ready.*Down for maintenance"):
        log_in(sshd.config)


def old_python():
    """The oldest that pyenv has for the relay, or else this one."""
    found = [path for minor in range(6, 11) for path in Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python")]
    return found[0] if found else sys.executable


def test_the_relay_runs_on_an_old_python(start_sshd, tmp_path):
    (tmp_path / "python3").symlink_to(old_python())
    sshd = start_sshd(env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    with closing(open_shell(sshd.host, config=sshd.config)) as shell:
        process = shell.start(["sh", "-c", 'echo "$PPID $0"; exec sleep 60', "é"])
        relay, word = wait_until(process.output).split()
        assert (psutil.Process(int(relay)).exe(), word) == (os.path.realpath(old_python()), "é")
        process.stop()
        far, near = connect(*listen(shell))
        with far, near:
            near.sendall(b"ping")
            far.sendall(far.recv(4))
            assert near.recv(4) == b"ping"
        assert listen(shell, loopback=False)[0]


def test_python_and_setup_are_the_fallback_where_path_has_no_python(start_sshd):
    sshd = start_sshd(env={"PATH": "/nonexistent"})
    (sshd.home / "my env").mkdir()
    (sshd.home / "my env" / "python3").symlink_to(sys.executable)
    with pytest.raises(ManagerError, match=r"(?s)no Python on its PATH.*python="):
        open_shell(sshd.host, config=sshd.config)
    open_shell(sshd.host, config=sshd.config, python="~/my env/python3").close()
    open_shell(sshd.host, config=sshd.config, setup=["echo loading", 'PATH="$HOME/my env"']).close()

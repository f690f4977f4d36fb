"""Who may attach, and what the state folder must survive."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import require, wait_until
from workers import attach
from workers.net.blocking import BlockingStream
from workers.protocol.handshake import Refused

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize(
    ("name", "options", "refusal"),
    [
        ("../up", {}, "cannot name a cluster"),
        ("x" * 65, {}, "cannot name a cluster"),
        (5, {}, "is text"),
        ("scan", {"lease": 0}, "lease must be"),
        ("scan", {"ssh_config": "file"}, "via="),
        ("scan", {"leese": 1}, "lease"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(desk, monkeypatch, name, options, refusal):
    monkeypatch.setenv("XDG_STATE_HOME", str(desk.state))
    with pytest.raises((TypeError, ValueError), match=refusal):
        attach(name, **options)
    assert not desk.state.exists()


@pytest.mark.slow
def test_another_user_gets_neither_into_the_folder_nor_through_the_port(desk):
    require(os.geteuid() == 0, "becoming another user needs root")
    desk.work("")
    source = """
        import workers.api.attach
        os.chdir(os.environ["XDG_STATE_HOME"])
        os.environ["XDG_STATE_HOME"] = "/proc/self/cwd"  # past the test's own private folders
        os.seteuid(65534)
        print(error_of(attach, "scan"), error_of(open, "hpc-workers/clusters/scan/coordinator.1"))
    """
    assert "Permission denied" in (told := desk.run(source).stdout) and "belongs to another user" in told
    for port, secure in zip(desk.claim["ports"], (True, False), strict=True):
        with socket.create_connection(("127.0.0.1", port), 20) as sock, pytest.raises(Refused, match="wrong cookie"):
            BlockingStream(sock).greet("a guess", secure=secure)
    desk.wait_for(clients=0)


@pytest.mark.slow
def test_a_folder_that_others_can_enter_is_refused(desk):
    desk.work("")
    desk.home.chmod(0o750)
    assert "open to other users" in desk.run("print(error_of(attach, 'scan'))").stdout
    assert "open to other users" in desk.command("clusters", code=1)
    desk.home.chmod(0o700)


@pytest.mark.slow
@pytest.mark.parametrize("after_a_death", [False, True])
def test_racing_attaches_meet_at_one_coordinator(desk, after_a_death):
    if after_a_death:
        desk.work("")
        desk.kill_coordinator()
    source = """
        import workers.api.attach
        note(sys.argv[1]), hold("gate")
        attach("scan")
        print(list(add_workers(2, name="cpu")), pmap(gated, range(3), name="map"))
    """
    racers = {name: desk.start(source, name) for name in "abc"}
    desk.await_runs(*racers)
    desk.open()
    assert {desk.finish(racer).stdout for racer in racers.values()} == {"[2, 3] [0, 1, 4]\n"}
    assert [path.name for path in desk.home.glob("coordinator.*")] == [f"coordinator.{1 + after_a_death}"]
    assert [desk.runs(x) for x in range(3)] == [1, 1, 1]


@pytest.mark.slow
def test_a_client_of_another_version_is_refused_and_can_still_list_and_stop(desk):
    desk.work("")
    source = """
        import workers.version
        real, workers.version.VERSION = workers.version.VERSION, "99.0"
        from workers import attach, cli
        try:
            attach("scan")
        except workers.WorkersError as error:
            assert f"runs hpc-workers {real} on" in str(error) and "this is 99.0" in str(error), error
            assert cli.main(["clusters"]) == cli.main(["stop", "scan"]) == 0
    """
    done = subprocess.run(
        [sys.executable, "-c", f"if 1:{source}"], env=desk.environment, capture_output=True, text=True, timeout=100
    )
    assert " serving " in done.stdout and "has ended" in done.stdout, done.stderr
    wait_until(lambda: not desk.processes())


@pytest.mark.slow
@pytest.mark.parametrize("is_running", [False, True])
def test_a_low_limit_on_processes_is_named(desk, is_running):
    """The limit does not bind root."""
    require(os.geteuid() == 0, "becoming a user with no other processes needs root")
    if is_running:
        desk.run("attach('scan')")
    source = """
        import resource, workers.api.attach, workers.named.saved
        for folder, _, files in os.walk(os.environ["XDG_STATE_HOME"]):
            for name in ("", *files):
                os.chown(os.path.join(folder, name), 54321, -1)
        os.chdir(os.environ["XDG_STATE_HOME"])
        os.environ["XDG_STATE_HOME"] = "/proc/self/cwd"  # past the test's own private folders
        os.setresuid(54321, 54321, 0)
        for limit in range(1, 7):
            resource.setrlimit(resource.RLIMIT_NPROC, (limit, 100))
            print(f"`ulimit -u`, is {limit}" in str(error := error_of(attach, "scan")) or error)
        os.setresuid(0, 0, 0)
        for folder, _, _ in os.walk("."):
            os.chown(folder, 0, -1)
    """
    desk.state.mkdir(exist_ok=True)
    assert desk.run(source).stdout == "True\n" * 6


def test_a_missing_interpreter_is_named(desk):
    assert "/no/python was not found" in desk.run("print(error_of(attach, 'scan', python='/no/python'))").stdout


@pytest.mark.slow
def test_a_folder_of_a_later_format_is_refused(desk):
    desk.work("cluster.close()")
    wait_until(lambda: not desk.processes())
    (desk.home / "coordinator.1").write_text(json.dumps(desk.claim | {"format": 2}))
    assert "version 2 of the format" in desk.run("print(error_of(attach, 'scan'))").stdout
    shutil.rmtree(desk.home)


@pytest.mark.slow
def test_a_claim_that_is_empty_or_from_a_lost_host_is_no_obstacle(desk):
    desk.work("pmap(gated, range(3), name='map'); cluster.close()")
    wait_until(lambda: not desk.processes())
    for stale in ("", json.dumps(desk.claim | {"state": "serving", "host": "gone", "address": "127.0.0.1:1"})):
        (claim,) = desk.home.glob("coordinator.*")
        claim.write_text(stale)
        desk.run("cluster = attach('scan'); assert pmap(gated, range(3), name='map') == [0, 1, 4]; cluster.close()")
    assert desk.runs(2) == 1


@pytest.fixture
def fill_disk(desk):
    """Puts the state folder on a small disk. The function fills it, and returns how to undo that."""
    require(os.geteuid() == 0, "mounting a small disk needs root")
    desk.state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,nr_inodes=200", "none", desk.state], check=True)

    def fill(*, files=False):
        (filler := desk.state / "filler").mkdir()
        with contextlib.suppress(OSError), open(filler / "bytes", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        with contextlib.suppress(OSError):
            for number in range(200 * files):
                (filler / str(number)).touch()
        return lambda: shutil.rmtree(filler)

    try:
        yield fill
        if desk.home.exists():
            desk.command("stop", "scan")
    finally:
        subprocess.run(["umount", "--lazy", desk.state], check=True)


@pytest.mark.slow
def test_on_a_full_disk_results_wait_for_room_and_new_work_is_refused(desk, fill_disk):
    work = "lambda x: gated(x) and not save_checkpoint(x) and bytes(50_000)"
    mapper = desk.begin(f"print(len(b''.join(pmap({work}, range(4, 9), name='map'))))")
    desk.await_runs(4)
    make_room = fill_disk()
    desk.open()
    assert "No space left on device. It holds those that it has" in mapper.stderr.readline()
    source = """
        assert remote_call_fetch(abs, ANY, -1) == 1
        print(error_of(pmap, abs, [1], name="new"))
        print(error_of(attach, "other"))
    """
    assert desk.work(source).stdout.count("No space left on device") == 2
    make_room()
    assert desk.finish(mapper).stdout == "250000\n"
    assert [desk.runs(x) for x in range(4, 9)] == [1] * 5


@pytest.mark.slow
def test_on_a_full_disk_a_refused_assignment_leaves_the_old_value(desk, fill_disk):
    desk.work("cluster.saved['handle'], cluster.saved['call'] = share('old'), remote_call(gated, 2, 7)")
    make_room = fill_disk()
    source = """
        (done := remote_call(abs, 3, -1)).result()
        for new in (share("new"), done, remote_call(hold, 3, "never")):
            for name in cluster.saved:
                assert "No space left" in str(error_of(cluster.saved.__setitem__, name, new))
    """
    desk.work(source)
    make_room()
    desk.kill_coordinator()
    source = """
        pathlib.Path("gate").touch()
        assert (cluster.saved["handle"].get(), cluster.saved["call"].result()) == ("old", 49)
        cluster.saved["handle"], cluster.saved["call"] = remote_call(abs, 2, -1), share("new")
        cluster.saved["handle"].result(), cluster.close()
    """
    desk.work(source)
    desk.work("assert (cluster.saved['handle'].result(), cluster.saved['call'].get()) == (1, 'new')")


@pytest.mark.slow
@pytest.mark.parametrize("is_dead", [False, True])
def test_stop_works_on_a_full_disk(desk, fill_disk, is_dead):
    desk.work("cluster.saved['channel'] = RemoteChannel()")
    if is_dead:
        desk.kill_coordinator()
    fill_disk(files=True)
    desk.command("stop", "scan")
    wait_until(lambda: not desk.processes())
    assert desk.claim["state"] == "ended"
    desk.command("stop", "scan", "--remove")
    assert not desk.home.exists()


@pytest.mark.slow
def test_on_a_full_disk_the_lease_ends_the_workers_and_values_wait_for_room(desk, fill_disk):
    # It is larger than the room that the cluster gains as it frees the script's snapshot.
    desk.work("cluster.saved['kept'] = remote_keep(bytes, 2, 6_000_000)")
    make_room = fill_disk()
    desk.run("attach('scan', lease=1)")
    wait_until(lambda: [one.pid for one in desk.processes()] == [desk.claim["pid"]])
    make_room()
    assert desk.run("print(len(attach('scan').saved['kept'].get()))").stdout == "6000000\n"


@pytest.mark.slow
def test_a_cancellation_that_fails_is_reported_and_tried_again(desk):
    desk.work("cluster.close()")
    guard = {"argv": ["/bin/sh", "-c", "test -e mended"], "env": {}, "cwd": str(desk.folder)}
    (path := desk.home / "guards" / "job.json").write_text(json.dumps(guard))
    assert "a job may be left" in desk.command("stop", "scan", "--remove", code=1) and path.exists()
    desk.open("mended")
    assert "may be left" not in desk.command("stop", "scan") and not path.exists()


@pytest.mark.slow
def test_a_claim_that_cannot_be_read_is_not_taken_for_none(desk):
    desk.work("")
    source = """
        import builtins, errno, workers.api.attach
        real_open = open
        def failing(path, *arguments, **options):
            if "coordinator." in str(path):
                raise OSError(errno.EIO, "Input/output error")
            return real_open(path, *arguments, **options)
        builtins.open = failing
        print(error_of(attach, "scan"))
    """
    assert "Input/output error" in desk.run(source).stdout and (desk.home / "coordinator.1").exists()


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("format-*")), ids=lambda path: path.name)
@pytest.mark.slow
def test_a_folder_that_a_release_stored_opens_whole(desk, sample):
    """samples/make.py made it."""
    shutil.copytree(sample, desk.home)
    for folder in (desk.home, desk.home.parent):
        folder.chmod(0o700)
    source = """
        cluster = attach("scan")
        saved = cluster.saved
        assert sorted(saved) == ["failed", "half", "number", "settings", "squares"]
        assert saved["squares"].result() == [0, 1, 4, 9] and saved["number"].result() == 42
        assert saved["settings"].get() == {"rate": 0.5} and type(saved["failed"].exception()) is ZeroDivisionError
        add_workers(1)
        stale = "auto" if sys.version_info[:2] == (3, 11) else "keep"  # another Python is a reason to run again
        assert pmap(os.path.getsize, ["a", "b"], name="half", retries=1, stale=stale) == [1, 22]
    """
    (desk.folder / "b").write_bytes(bytes(22))
    desk.run(source)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("contents-*")), ids=lambda path: path.name)
def test_channels_and_kept_values_that_a_release_stored_open(desk, sample):
    """samples/make_contents.py made it."""
    shutil.copytree(sample, desk.home)
    for folder in (desk.home, desk.home.parent):
        folder.chmod(0o700)
    source = """
        saved = attach("scan").saved
        first, kept = saved["channel"]
        assert (first, kept.get(), type(error_of(saved["failed"].get))) == ("first", 42, WorkersError)
    """
    desk.run(source)

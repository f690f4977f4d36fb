"""All of it works when the coordinator outlives the script."""

import shutil

import pytest

from tests.managers.packages.test_own_packages import Lab
from tests.support import require, wait_until


@pytest.mark.slow
def test_a_saved_gang_in_a_built_environment_is_collected_by_the_next_script(index, desk):
    start = 'cluster = attach("scan"); group = add_workers(LocalManager(2, packages=["alpha<2"]), name="cpu")\n'
    program = 'lambda: hold("gate") or (os.environ["RANK"], __import__("alpha").VERSION)'
    desk.run(f'{start}cluster.saved["gang"] = remote_gang({program}, group)')
    desk.open()
    assert desk.run(f'{start}print(cluster.saved["gang"].result())').stdout == "[('0', '1.0'), ('1', '1.0')]\n"


@pytest.mark.slow
def test_a_cluster_with_other_packages_is_refused_until_it_has_ended(index, desk):
    ask = 'add_workers(1, name="cpu"); print(remote_call_fetch(lambda: __import__("alpha").VERSION, ANY))'
    refused = 'assert "started with other packages" in str(error_of(attach, "scan", packages=["alpha>=2"]))'
    for _ in range(2):
        assert desk.run(f'attach("scan", packages=["alpha<2"]); {ask}; {refused}').stdout == "1.0\n"
    assert desk.run(f'{refused}; attach("scan"); {ask}').stdout == "1.0\n"
    desk.wait_for(workers=1)
    desk.kill_coordinator()
    desk.run(refused)  # its workers wait to be taken over
    desk.command("stop", "scan")
    assert desk.run(f'attach("scan", packages=["alpha>=2"]); {ask}').stdout == "2.0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        'attach("scan", packages=wanted)',
        'attach("scan"), add_workers(LocalManager(1, packages=wanted), name="cpu")',
    ],
)
def test_a_branch_that_has_moved_counts_as_other_packages(index, desk, start):
    require(shutil.which("git"), "needs git")
    (lab := Lab(desk.folder, "")).release(1)
    source = f'wanted = ["mine @ git+{lab.source.as_uri()}@main"]; start = lambda: ({start})\n'
    for _ in range(2):
        desk.run(f"{source}start()")
    lab.release(2)
    assert "packages" in desk.run(f"{source}print(error_of(start))").stdout.partition("other")[2]


@pytest.mark.slow
def test_a_saved_gang_fails_with_its_coordinator_and_one_that_waited_runs_once(desk):
    source = """
        def program(name):
            return note(name), hold(name), os.environ["RANK"]

        running = remote_gang(program, group, "never")
        while not running.running():
            time.sleep(0.01)
        cluster.saved["running"], cluster.saved["waiting"] = running, remote_gang(program, group, "gate")
    """
    desk.work(source)
    wait_until(lambda: desk.runs("never") == 2)
    desk.kill_coordinator()
    desk.open()
    source = """
        assert "coordinator died while this gang ran" in str(cluster.saved["running"].exception())
        assert [result[-1] for result in cluster.saved["waiting"].result()] == ["0", "1"]
    """
    desk.work(source)
    assert (desk.runs("never"), desk.runs("gate")) == (2, 2)


def test_an_item_of_a_named_map_gets_more_memory(slurm_cgroup, desk):
    source = """
        attach("scan")
        add_workers(SlurmManager(1, memory="150M", max_memory="300M"))
        print(pmap(lambda size: len(b"x" * (size << 20)) and my_id(), [1, 170, 1], name="map"))
    """
    assert desk.run(source).stdout == "[2, 3, 2]\n"


def test_from_a_laptop_a_sweep_with_a_bug_and_a_hang_is_run_watched_and_reported(index, slurm, desk, start_sshd):
    sshd = start_sshd(env=slurm.env | index.env | {"XDG_STATE_HOME": desk.state})
    source = f"""
        attach("scan", via={sshd.host!r}, ssh_config={str(sshd.config)!r}, packages=["alpha<2"])
        add_workers(SlurmManager(2, time="10m"), name="cpu")

        def fit(x):
            import alpha
            return hold("gate") if x == 2 else (alpha.VERSION, 1 / (x - 1))

        print(pmap(fit, range(4), name="sweep", batch_size=1, on_error=lambda error: type(error).__name__))
        print(report("run.html"))
    """
    client, flags = desk.start(source), ["--via", sshd.host, "--ssh-config", sshd.config]
    desk.wait_for(90, maps=[["sweep", 3, 4]])
    assert "ZeroDivisionError" in (top := desk.command("top", "scan", "--once", *flags)) and "3/4" in top
    assert "in hold" in desk.command("stacks", "scan", *flags)
    desk.open()
    results, report = desk.finish(client).stdout.split("\n", 1)
    assert results == "[('1.0', -1.0), 'ZeroDivisionError', None, ('1.0', 0.5)]"
    assert "SlurmManager(" in report and "fit" in (desk.folder / "run.html").read_text()

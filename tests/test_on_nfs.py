"""The stores on real NFS, where one host caches what another has changed, and an open file outlives its name."""

import pytest

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]
SCAN = """
    def square(x):
        open(f"ran-{{x}}", "x").close()  # fails if it runs again
        return x * x

    add_workers(1)
    assert pmap(square, range({count}), journal="journal") == [x * x for x in range({count})]
"""


def test_two_hosts_take_turns_at_a_journal(nfs):
    for host, count in (("a", 3), ("b", 5), ("a", 7)):
        nfs.run(host, SCAN.format(count=count))
    assert nfs.run("b", "print(len(list(pathlib.Path().glob('ran-*'))))") == "7\n"


def test_a_job_is_collected_on_a_host_that_looked_before_it_ended(nfs):
    source = """
        import time
        from managers import LocalManager

        def gated(x):
            while not os.path.exists("gate"):
                time.sleep(0.1)
            return -x

        Registry("runs").map(LocalManager(1), gated, range(3), name="scan")
        elsewhere = Registry("../b/runs")["scan"]
        assert not elsewhere.results()
        open("gate", "w").close()
        print(elsewhere.result(200))
    """
    assert nfs.run("a", source).endswith("[0, -1, -2]\n")


def test_a_named_cluster_is_removed_whole(nfs):
    nfs.run("a", "attach('scan'), add_workers(1, name='cpu'), pmap(abs, range(-3, 0), name='sizes')")
    source = """
        subprocess.run([sys.executable, "-m", "workers", "stop", "--remove", "scan"], check=True)
        print(os.listdir("state/hpc-workers/clusters"))
    """
    assert nfs.run("a", source).endswith("[]\n")

"""Detached jobs and journals, as the project changes around them."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_jobs_modules_lie_where_the_scripts_do_and_run_as_submitted(detached):
    detached.write({
        "pkg/__init__.py": "",
        "pkg/params.yaml": "depth: 3",
        "pkg/model.py": """
            import importlib.resources, pathlib
            HERE = pathlib.Path(__file__).parent
            def fit():
                (HERE / "result.txt").write_text("as imported")
                return (HERE / "params.yaml").read_text(), (importlib.resources.files("pkg") / "params.yaml").is_file()
        """,
    })  # fmt: skip
    detached.run_quietly("""
        from pkg import model
        start()
        pathlib.Path(model.__file__).write_text("def fit(): return 'edited'")
        assert fetch(model.fit) == ("depth: 3", True)
    """)
    assert (detached.folder / "pkg/result.txt").read_text() == "as imported"


@pytest.mark.slow
def test_a_folder_that_is_named_only_in_data_can_be_imported(detached):
    detached.write({"models/net.py": "SIZE = 1", "losses/deep/mean.py": "SIZE = 2", "target.txt": "losses.deep.mean"})
    detached.run_quietly("""
        size = lambda name: importlib.import_module(name).SIZE
        job = registry.submit(LocalManager(1), lambda config: size(config["_target_"]), {"_target_": "models.net"})
        assert job.result() == 1
        os.rename("models", "moved")
        assert job.resubmit(items=[0]).result() == 1
        assert registry.submit(LocalManager(1), lambda: size(open("target.txt").read())).result() == 2
    """)


@pytest.mark.slow
def test_variables_are_stored_for_their_owner_alone(detached):
    detached.run_quietly("""
        os.environ["TOKEN"] = "secret"
        job = registry.submit(LocalManager(1), lambda: len(os.environ["TOKEN"]), name="one")
        assert job.result() == 6
        del os.environ["TOKEN"]
        assert job.resubmit(items=[0]).result() == 6
    """)
    files = [path for path in (detached.folder / "runs/jobs").rglob("*") if path.is_file()]
    (holder,) = [path for path in files if b"secret" in path.read_bytes()]
    assert holder.stat().st_mode & 0o077 == 0


def test_a_journal_never_mixes_bound_arguments(local):
    local.run_quietly("""
        import functools, numpy as np
        ran = []

        def work(data, x, rate=1):
            ran.append(x)
            return float(np.sum(data.get() if hasattr(data, "get") else data) * x * rate)

        class Scaled:
            def __init__(self, rate):
                self.rate = rate
            def __call__(self, x):
                return work(1, x, self.rate)

        def resume(f):
            ran.clear()
            return pmap(f, [1], journal="journal", stale="raise", ignore=["ran"])[0], len(ran)

        first = functools.partial(work, np.ones(2), rate=2)
        assert resume(first) == (4, 1)
        for f, value in [
            (functools.partial(work, np.ones(2), rate=3), 6),
            (functools.partial(work, np.ones(4), rate=2), 8),
            (functools.partial(work, share(5), rate=2), 10),
            (functools.partial(work, share(6), rate=2), 12),
            (Scaled(7), 7),
            (Scaled(9).__call__, 9),
        ]:
            assert resume(f) == (value, 1)
        assert resume(first) == (4, 0)
    """)


def test_a_released_journal_resumes_for_the_same_bound_arguments_only(local):
    """Never write the sample anew: it stands for journals that do not record their bound arguments."""
    shutil.copytree(Path(__file__).parents[1] / "store/version-1-bound", local.folder / "journal")
    local.run("""
        import functools, operator
        stale = "raise" if sys.version_info[:2] == (3, 11) else "keep"  # the sample's Python
        assert pmap(functools.partial(operator.mul, 2), [5], journal="journal", stale=stale) == [10]
        assert not any(b"values" in path.read_bytes() for path in pathlib.Path("journal").glob("*.v2.records"))
        assert pmap(functools.partial(operator.mul, 3), [5], journal="journal") == [15]
    """)

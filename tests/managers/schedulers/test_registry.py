"""Detached jobs on each scheduler."""

from tests.managers.schedulers.support import sites
from workers import Registry, Requeue, load_checkpoint, save_checkpoint


@sites()
def test_submit_map_and_after(site, tmp_path):
    registry, manager, made = Registry(tmp_path / "my jobs"), site.Manager(2), tmp_path / "made"
    first = registry.submit(manager, lambda: made.write_text("abc"))
    mapped = registry.map(manager, lambda index: made.read_text()[index], range(3), chunk_size=2, after=first)
    assert mapped.result(timeout=90) == ["a", "b", "c"]
    assert first.result() == 3


@sites("gridengine", "htcondor", "lsf")
def test_a_job_has_itself_requeued_and_resumes(site, tmp_path):
    def work():
        if load_checkpoint() is None:
            save_checkpoint("half")
            raise Requeue
        return f"{load_checkpoint()} and half"

    assert Registry(tmp_path / "jobs").submit(site.Manager(), work).result(timeout=90) == "half and half"

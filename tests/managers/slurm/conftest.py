import pytest

from workers import Cluster


@pytest.fixture
def cluster(use_slurm):
    """Depends on the lab so that it closes first."""
    with Cluster() as cluster:
        yield cluster

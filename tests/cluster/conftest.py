import pytest

from tests.cluster.rig import ADDRESS, Cluster
from tests.workspace import BUILDKIT


@pytest.fixture
def cluster():
    with Cluster() as started:
        yield started


@pytest.fixture
def join(cluster):
    """Has a workspace name the cluster, and run its commands where that can be reached."""

    def join(workspace):
        workspace.configure(cluster={"ray": ADDRESS})
        workspace.env |= cluster.credentials
        workspace.command = [*cluster.inside, *BUILDKIT]

    return join

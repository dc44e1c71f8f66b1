import pytest

from tests.agent.nodes import Nodes


@pytest.fixture
def nodes(spawn, coordinator, job):
    return Nodes(spawn, coordinator.address, job)

import pytest
from click.testing import CliRunner

from meshgate._cli import main
from meshgate.ops import Client
from tests.harness import PATIENCE


@pytest.fixture
def ops(coordinator):
    return Client(coordinator.address, timeout=PATIENCE)


@pytest.fixture
def command(coordinator, monkeypatch):
    """Runs `meshgate` in this process, checks its exit code and returns what it printed."""
    monkeypatch.setenv("MESHGATE_COORDINATOR", coordinator.address)

    def run(*arguments, code=0, **options):
        result = CliRunner().invoke(
            main, list(map(str, arguments)), catch_exceptions=False, color=True, **options
        )
        assert result.exit_code == code, result.output
        return result.output

    return run

import pytest

from tests.security.support import Altered, assert_no_traceback, new_credentials


@pytest.fixture(scope="session")
def creds(tmp_path_factory):
    """What `meshgate credentials` wrote. Do not change it."""
    return new_credentials(tmp_path_factory.mktemp("creds"))


@pytest.fixture(scope="session")
def other_creds(tmp_path_factory):
    return new_credentials(tmp_path_factory.mktemp("other"))


def _starting(tmp_path_factory):
    started = []

    def start(*flags, **alterations):
        started.append(Altered(tmp_path_factory.mktemp("coordinator"), *flags, **alterations))
        return started[-1]

    yield start
    for one in started:
        one.kill()
    for one in started:
        assert_no_traceback(one)


start = pytest.fixture(_starting, name="start")
start_for_module = pytest.fixture(_starting, name="start_for_module", scope="module")

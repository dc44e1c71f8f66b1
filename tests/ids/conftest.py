import functools
import shutil
import subprocess

import pytest

from tests.ids.support import HERE, Remote


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """`build("flagcx", "ALLOCATES")` gives the path of a stand-in library with those macros."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, cc")

    @functools.cache
    def build(kind, *macros, soname=None):
        path = tmp_path_factory.mktemp("library") / (soname or f"lib{kind}.so")
        flags = [f"-D{macro}" for macro in macros] + [f"-Wl,-soname,{soname}"] * bool(soname)
        command = ["cc", "-shared", "-fPIC", *flags, "-o", path, HERE / f"{kind}.c"]
        subprocess.run(command, check=True)
        return str(path)

    return build


@pytest.fixture
def remote(spawn, coordinator, job):
    """`remote(**settings)` starts a rank of this test's job in a process of its own."""

    def start(env=None, **settings):
        return Remote(spawn, {"coordinator": coordinator.address, "job": job, **settings}, env)

    return start

"""A server in one process and simulated nodes in two others, with a stopwatch around them."""

import contextlib
import gc
import multiprocessing
import os
import resource
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

CLIENT_PROCESSES = 2
PATIENCE = 120

# torch asks DNS for the name of every TCPStore connection, on loopback too. This keeps thousands
# of queries off the network, and their time off its score.
os.environ["RES_OPTIONS"] = "attempts:0"


class Cost(NamedTuple):
    wall: float
    cpu: float
    busiest_thread: float


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock for all threads of a process.


def cpu_seconds_by_thread(pid):
    found = Counter()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # It has ended.
            found[thread.name] = int((thread / "schedstat").read_text().split()[0]) / 1e9
    return found


def connections_to(pid):
    return sum(c.status == psutil.CONN_ESTABLISHED for c in psutil.Process(pid).net_connections())


class Remote:
    """An object in a new process. Imports and `__init__` happen before any stopwatch starts."""

    def __init__(self, factory, *arguments):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_host, args=(theirs, factory, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def send(self, method, *arguments):
        self._pipe.send((method, arguments))

    def receive(self):
        assert self._pipe.poll(PATIENCE), "a benchmark process hangs"
        result, error = self._pipe.recv()
        assert not error, error
        return result

    def close(self):
        self._process.kill()
        self._process.join()


def _host(pipe, factory, arguments):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Thousands of nodes, each with something to log.
    try:
        subject = factory(*arguments)
        pipe.send((None, None))
        while True:
            method, arguments = pipe.recv()
            pipe.send((getattr(subject, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def _nodes(factory, *arguments):
    gc.disable()  # A real node does not pay for the objects of a thousand others.
    return factory(*arguments)


@contextlib.contextmanager
def serving(factory, *arguments):
    with contextlib.closing(Remote(factory, *arguments)) as server:
        server.receive()
        yield server


class Fleet:
    """`factory(indexes, *arguments)` plays some of the nodes in each client process."""

    def __init__(self, factory, count, *arguments):
        self.count = count
        shares = (range(first, count, CLIENT_PROCESSES) for first in range(CLIENT_PROCESSES))
        self._remotes = [Remote(_nodes, factory, share, *arguments) for share in shares]

    def __enter__(self):
        for remote in self._remotes:
            remote.receive()
        return self

    def __exit__(self, *_):
        for remote in self._remotes:
            remote.close()

    def do(self, method, *arguments):
        """Everything that the processes return, in one list."""
        for remote in self._remotes:
            remote.send(method, *arguments)
        return [item for remote in self._remotes for item in remote.receive() or ()]

    def time(self, server_pid, method, *arguments):
        threads = cpu_seconds_by_thread(server_pid)
        wall, cpu = time.perf_counter(), cpu_seconds(server_pid)
        self.do(method, *arguments)
        wall, cpu = time.perf_counter() - wall, cpu_seconds(server_pid) - cpu
        return Cost(wall, cpu, max((cpu_seconds_by_thread(server_pid) - threads).values()))

"""Lets any number of people look at a job, at a bounded cost to the job.

A look takes time in proportion to the job, so all who are waiting share the next one, and each is
followed by a rest. The core keeps no version: a snapshot gets a new one if it is unlike the last.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from hashlib import sha256

from meshgate._names import fold_names
from meshgate_coordinator.core.job import Job
from meshgate_coordinator.core.problems import Kind, RejectedError
from meshgate_coordinator.engine import Engine
from meshgate_coordinator.rpc.ops_status import Snapshot, snapshot

WATCH_INTERVAL = 0.25
_REST_PER_SECOND_OF_WORK = 2
_LONGEST_REST = 1.0
_TROUBLE_POLL = 0.1


class Viewer:
    """For one job name on one engine."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._name = name
        self.watchers = 0
        self._turn = asyncio.Lock()
        self._rested_at = 0.0
        self._next: asyncio.Task[Snapshot] | None = None
        self._digest = b""
        self._version = 0
        self._polling: asyncio.Task[Snapshot] | None = None

    async def fresh(self) -> Snapshot:
        """Shows all that happened before the call. The result is shared: do not change it."""
        self._next = self._next or _shared(asyncio.create_task(self._look()))
        return await asyncio.shield(self._next)

    async def after(self, version: int) -> Snapshot:
        """Waits for a snapshot with a higher version."""
        if self._version > version:
            return await self.fresh()
        while True:
            if self._polling is None or self._polling.done():
                self._polling = _shared(asyncio.create_task(self._poll(self._version)))
            if (seen := await asyncio.shield(self._polling)).status.version > version:
                return seen

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[Job]:
        """For work that takes time in proportion to the job."""
        now = self._engine.now
        async with self._turn:
            await asyncio.sleep(max(0.0, self._rested_at - now()))
            started = now()
            try:
                yield find_job(self._engine, self._name)
            finally:
                rest = _REST_PER_SECOND_OF_WORK * (now() - started)
                self._rested_at = now() + min(rest, _LONGEST_REST)

    async def _look(self) -> Snapshot:
        this = self._next
        try:
            async with self.turn() as job:
                self._next = None  # Whoever asks from here on needs a later look.
                seen = await snapshot(self._engine, job)
        finally:
            if self._next is this:
                self._next = None
        seen.status.store_trouble = await stored(self._engine)
        digest = sha256(b"".join(part.SerializeToString() for part in seen)).digest()
        if digest != self._digest:
            # Taken from the clock, so that versions go on rising after a restart.
            self._version = max(self._version + 1, int(1000 * self._engine.now()))
            self._digest = digest
        seen.status.version = self._version
        return seen

    async def _poll(self, version: int) -> Snapshot:
        """One task does this for all watchers, so an idle one costs nothing."""
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            seen = await self.fresh()
            if seen.status.version > version or not self.watchers:
                return seen


def find_job(engine: Engine, name: str) -> Job:
    if name not in engine.registry.jobs and (outside := engine.registry.waiting_outside(name)):
        raise RejectedError(
            Kind.NOT_FOUND,
            f'there is no job "{name}". Waiting for it: {fold_names(outside)}. A joiner that '
            "states a topology, or `meshgate apply`, creates it",
        )
    return engine.registry.job(name, engine.now())


async def stored(engine: Engine) -> str:
    """Waits until all that has happened is stored, or returns why it cannot be."""
    if trouble := engine.store_trouble:
        return trouble
    commit = asyncio.create_task(engine.committed())
    try:
        while not (await asyncio.wait([commit], timeout=_TROUBLE_POLL))[0]:
            if trouble := engine.store_trouble:
                return trouble
        return ""
    finally:
        commit.cancel()


def _shared(task: asyncio.Task[Snapshot]) -> asyncio.Task[Snapshot]:
    """All who asked may have gone by the time that it fails, and that is no error to log."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task

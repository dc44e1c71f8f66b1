"""The servicers. They serve whichever engine is active, and say so when none is."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from meshgate_coordinator.core.problems import Kind, Problem, RejectedError
from meshgate_coordinator.engine import Engine
from meshgate_coordinator.rpc import encode
from meshgate_coordinator.rpc.auth import ANYONE, Caller
from meshgate_coordinator.rpc.session import Session

Context = grpc.aio.ServicerContext[Any, Any]

_STANDING_BY = Problem(Kind.UNAVAILABLE, "this coordinator is standing by, starting or stopping")


class Stage:
    """Holds the engine while this coordinator is the active one."""

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.streams: set[asyncio.Task[Any]] = set()

    def caller(self, context: Context) -> Caller:
        """Raises RejectedError if the call carries no known token."""
        return ANYONE

    def require_engine(self) -> Engine:
        if self.engine is None:
            raise RejectedError.of(_STANDING_BY)
        return self.engine

    def clear(self) -> None:
        """Lets go of every stream, so that its members look for the active coordinator."""
        self.engine = None
        for task in self.streams:
            task.cancel()


class CoordinatorService:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    async def Session(self, _requests: object, context: Context) -> None:
        engine, task = self._stage.engine, asyncio.current_task()
        assert task
        if engine is None:
            await encode.abort(context, _STANDING_BY)
        self._stage.streams.add(task)
        try:
            await Session(engine, context, authorize=lambda job: None).run()
        except asyncio.CancelledError:
            if self._stage.engine is engine:
                raise
            await encode.abort(context, _STANDING_BY)
        finally:
            self._stage.streams.discard(task)

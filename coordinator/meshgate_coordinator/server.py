"""One coordinator process: listens, takes the store, runs an engine on it, and stops cleanly."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from meshgate._address import join_address, split_address
from meshgate.v1 import coordinator_pb2_grpc, ops_pb2_grpc
from meshgate_coordinator.core.registry import KEEP_IDLE_JOBS
from meshgate_coordinator.engine import Engine, Observer
from meshgate_coordinator.logs import EventLog
from meshgate_coordinator.rpc.ops import OpsService
from meshgate_coordinator.rpc.options import KEEPALIVE, server_options
from meshgate_coordinator.rpc.services import CoordinatorService, Stage
from meshgate_coordinator.store import format, open_store
from meshgate_coordinator.store.base import DeposedError, Store, StoreError, StoreUnavailableError

log = logging.getLogger("meshgate.coordinator")

SERVICES = ("meshgate.v1.CoordinatorService", "meshgate.v1.OpsService")
_LAST_WRITE_SECONDS = 1.0


class StartError(Exception):
    """The coordinator cannot run as asked. The message says why."""


@dataclass(frozen=True)
class Settings:
    listen: str = "127.0.0.1:29600"
    store: str = "sqlite:meshgate.db"
    keepalive: float = KEEPALIVE
    keep_idle_jobs: float = KEEP_IDLE_JOBS
    libraries: Mapping[str, str | None] = field(default_factory=dict)


class Coordinator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.stage = Stage()
        self.observers: list[Observer] = [EventLog()]
        self.address = ""
        """Where it listens, once it does."""
        self._health = health.aio.HealthServicer()

    async def run(self) -> None:
        """Until cancelled. Raises StartError."""
        server = grpc.aio.server(options=server_options(self._settings.keepalive))
        self._add_services(server)
        self._listen(server)
        await self._report_health(active=False)
        await server.start()
        try:
            await self._take_turns(open_store(self._settings.store))
        except (StoreError, StoreUnavailableError) as error:
            raise StartError(f"cannot use the store {self._settings.store}: {error}") from None
        finally:
            await server.stop(grace=0.5)

    async def _take_turns(self, store: Store) -> None:
        try:
            while True:
                with contextlib.suppress(DeposedError):
                    await self._lead(store)
                log.warning("another coordinator may have taken over; standing by")
        finally:
            await store.close()

    async def _lead(self, store: Store) -> None:
        saved = format.decode(await store.acquire())
        await store.write(format.STAMP)
        engine = Engine(store, saved, self._settings.libraries, self._settings.keep_idle_jobs)
        engine.observers = self.observers
        del saved
        gc.freeze()
        ends = [asyncio.create_task(engine.run()), asyncio.create_task(store.deposed())]
        try:
            self.stage.engine = engine
            await self._report_health(active=True)
            jobs = len(engine.registry.jobs)
            log.info(
                "listening on %s with %d stored jobs",
                self.address,
                jobs,
                extra={"address": self.address},
            )
            await next(asyncio.as_completed(ends))
        except asyncio.CancelledError:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(engine.committed(), _LAST_WRITE_SECONDS)
            raise
        finally:
            # The engine goes first: streams that close because it stops are not lost members.
            for end in ends:
                end.cancel()
            self.stage.clear()
            await asyncio.wait(ends)
            await self._report_health(active=False)

    def _add_services(self, server: grpc.aio.Server) -> None:
        coordinator_pb2_grpc.add_CoordinatorServiceServicer_to_server(
            CoordinatorService(self.stage), server
        )
        ops_pb2_grpc.add_OpsServiceServicer_to_server(OpsService(self.stage), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )

    def _listen(self, server: grpc.aio.Server) -> None:
        listen = self._settings.listen
        try:
            host, port = split_address(listen)
            # gRPC would only say that it failed, and would settle for some of a name's addresses.
            for family, _, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
                socket.create_server(address, family=family).close()
            self.address = join_address(host, server.add_insecure_port(join_address(host, port)))
        except (OSError, ValueError, RuntimeError) as error:
            why = str(getattr(error, "strerror", None) or error).split(" (while")[0]
            raise StartError(f"cannot listen on {listen}: {why}") from None

    async def _report_health(self, active: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *SERVICES):
            await self._health.set(service, statuses.SERVING if active else statuses.NOT_SERVING)

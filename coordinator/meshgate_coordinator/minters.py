"""Real IDs made on the coordinator's side, in one child process per generation.

Each ID leaves a thread and a listening socket in the process that made it, and the library can
crash. A child takes both with it when it ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

from meshgate_coordinator.core.effects import Mint, StopMinter
from meshgate_coordinator.core.problems import Kind, RejectedError

if TYPE_CHECKING:
    from meshgate_coordinator.engine import Engine

_PATIENCE = 30.0
_RETRY_PROBE_AFTER = 5.0


class _MinterError(Exception):
    pass


class _Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process

    async def ask(self, question: str) -> str:
        """minter_child.py is the other end."""
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(f"{question}\n".encode())
            line = await asyncio.wait_for(self.process.stdout.readline(), _PATIENCE)
        except asyncio.TimeoutError:
            raise _MinterError(f"the coordinator's minter hung for {_PATIENCE:g} s") from None
        except (OSError, RuntimeError):
            line = b""
        word, _, answer = line.decode(errors="replace").strip().partition(" ")
        if word != "ok":
            raise _MinterError(answer or await self.death())
        return answer

    async def death(self) -> str:
        return f"the coordinator's minter exited with code {await self.process.wait()}"


class Minters:
    def __init__(self, engine: Engine, libraries: Mapping[str, str | None]) -> None:
        self._engine = engine
        self._libraries = libraries
        self._versions: dict[str, str | _MinterError] = {}
        self._probing = asyncio.Lock()
        self._probed_at: dict[str, float] = {}
        self._running: dict[tuple[str, int], tuple[asyncio.Task[None], asyncio.Queue[Mint]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def is_probed(self, id_kind: str) -> bool:
        if isinstance(version := self._versions.get(id_kind), _MinterError):
            return self._engine.now() < self._probed_at[id_kind] + _RETRY_PROBE_AFTER
        return version is not None

    async def probe(self, id_kind: str) -> None:
        """Finds out what `version` will say."""
        async with self._probing:
            if not self.is_probed(id_kind):
                try:
                    async with self._child(id_kind) as child:
                        self._versions[id_kind] = await child.ask("version")
                except _MinterError as error:
                    self._versions[id_kind] = error
                self._probed_at[id_kind] = self._engine.now()

    def version(self, id_kind: str) -> str | None:
        if isinstance(version := self._versions.get(id_kind), _MinterError):
            message = f"the coordinator cannot mint {id_kind} IDs: {version}"
            raise RejectedError(Kind.ID_LIBRARY, message)
        return version

    def obey(self, order: Mint | StopMinter) -> None:
        key = order.job, order.generation
        if isinstance(order, StopMinter):
            if running := self._running.pop(key, None):
                running[0].cancel()
            return
        if key not in self._running:
            orders: asyncio.Queue[Mint] = asyncio.Queue()
            task = asyncio.create_task(self._serve(order, orders))
            self._running[key] = task, orders
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._running[key][1].put_nowait(order)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, first: Mint, orders: asyncio.Queue[Mint]) -> None:
        engine, key = self._engine, (first.job, first.generation)

        async def mint_forever(child: _Child) -> str:
            try:
                while True:
                    order = await orders.get()
                    id = bytes.fromhex(await child.ask("mint"))
                    engine.registry.minted(*key, order.communicator, id, engine.now())
                    engine.poke()
            except _MinterError as error:
                return str(error)

        try:
            async with self._child(first.id_kind) as child:
                ends = [asyncio.create_task(end) for end in (mint_forever(child), child.death())]
                try:
                    why = await next(asyncio.as_completed(ends))
                finally:
                    for end in ends:
                        end.cancel()
        except _MinterError as error:
            why = str(error)
        self._running.pop(key, None)
        engine.registry.minter_lost(*key, why, engine.now())
        engine.poke()

    @contextlib.asynccontextmanager
    async def _child(self, id_kind: str) -> AsyncIterator[_Child]:
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "meshgate_coordinator.minter_child"),
                *(id_kind, self._libraries.get(id_kind) or ""),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            raise _MinterError(f"the coordinator's minter did not start: {error}") from None
        try:
            yield _Child(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

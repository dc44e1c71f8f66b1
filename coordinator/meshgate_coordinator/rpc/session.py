"""One Session stream: hands its messages to the core in order, and writes back what it is sent."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import grpc

from meshgate import _limits as limits
from meshgate._jobspec import JobSpec
from meshgate.v1 import coordinator_pb2 as pb
from meshgate_coordinator.core import messages as m
from meshgate_coordinator.core.problems import Kind, RejectedError
from meshgate_coordinator.engine import Engine
from meshgate_coordinator.rpc import decode, encode
from meshgate_coordinator.rpc.arrivals import Arrivals
from meshgate_coordinator.rpc.auth import Caller, Role
from meshgate_coordinator.rpc.backlog import Backlog

Preparation = Callable[[], Awaitable[None]]

_BATCH = 128
# One stream's batch gives way to the others after this long.
_TURN_SECONDS = 0.01
# Even an empty message takes memory.
_HOLDING_BYTES = 256
_FIRST_WRITE_SECONDS = 10.0


class Session:
    """A message may need work first: a spec to upload or inspect, a library to probe. That must
    not hold up the stream, which the upload comes by, so only that member's later messages wait.
    """

    def __init__(
        self,
        engine: Engine,
        backlog: Backlog,
        context: grpc.aio.ServicerContext[Any, Any],
        caller: Caller,
    ) -> None:
        self._engine = engine
        self._registry = engine.registry
        self._backlog = backlog
        self._context = context
        self._caller = caller
        self._hello_bytes: dict[m.Link, int] = {}
        self._all_hello_bytes = 0
        self._links: dict[str, m.Link] = {}
        # As bytes: a parsed message would keep its whole batch in memory.
        self._held: dict[m.Link, deque[bytes]] = {}
        self._held_bytes = 0
        self._uploads: dict[m.Link, dict[str, asyncio.Future[bytes]]] = {}
        self._outbox: list[tuple[str, m.Notice]] = []
        self._writing = self._has_written = False
        self._first_write: asyncio.Task[Any] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._is_overdue = False

    async def run(self, arrivals: Arrivals) -> None:
        """Raises RejectedError."""
        self._caller.require(Role.WORKER)
        timer = asyncio.get_running_loop().call_later(
            limits.HELLO_SECONDS, self._end_silence, asyncio.current_task()
        )
        try:
            data = await self._context.read()
            await arrivals.wait_for_batch()
            while await self._take(data):
                del data  # It may be a large upload.
                data = await self._context.read()
        except asyncio.CancelledError:
            if not self._is_overdue:
                raise
            # Worth another try: the Hello may have been stuck in a queue.
            message = f"no Hello came within {limits.HELLO_SECONDS} s"
            raise RejectedError(Kind.UNAVAILABLE, message) from None
        finally:
            self._closed = True
            timer.cancel()
            for task in self._tasks - {self._first_write}:
                task.cancel()
            for link in self._links.values():
                self._registry.closed(link, self._engine.now())
            self._caller.hello_bytes -= self._all_hello_bytes
            self._outbox.clear()
            self._engine.poke()
            if first_write := self._first_write:
                # It carries the headers. Until it is done, gRPC would add them to the status too.
                await asyncio.wait([first_write], timeout=_FIRST_WRITE_SECONDS)
                first_write.cancel()

    def deliver(self, incarnation: str, notice: m.Notice) -> None:
        self._backlog.messages = 0
        self._send(incarnation, notice)

    def _send(self, incarnation: str, notice: m.Notice) -> None:
        if not self._closed:
            self._outbox.append((incarnation, notice))
            if not self._writing:
                self._writing = True
                self._spawn(self._write())

    def _end_silence(self, stream: asyncio.Task[Any] | None) -> None:
        if stream and not self._links:
            self._is_overdue = stream.cancel()

    async def _take(self, data: object) -> bool:
        """False at the end of the stream."""
        if not isinstance(data, bytes):
            return False
        if self._backlog.is_full:
            await self._backlog.drain(self._engine)
        messages = decode.batch(data)
        turn_ends = time.monotonic() + _TURN_SECONDS
        for message in messages:
            if time.monotonic() > turn_ends:
                self._engine.poke()
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_SECONDS
            self._receive(message)
        self._engine.poke()
        if len(self._outbox) > limits.UNREAD_REPLIES:
            raise _past_limit("replies that are unread", limits.UNREAD_REPLIES)
        return True

    def _receive(self, message: pb.MemberMessage) -> None:
        body, link = message.WhichOneof("body"), self._links.get(message.incarnation)
        if body == "hello":
            self._caller.require(Role.WORKER, message.hello.job)
            link = link or self._new_link(message.incarnation)
            self._count_hello(link, message.hello.ByteSize())
        if not link or not body:
            raise RejectedError(Kind.INVALID_REQUEST, "a member must start with a Hello")

        if body == "upload":
            wanted = self._uploads.get(link, {}).get(message.upload.digest)
            if wanted and not wanted.done():
                wanted.set_result(message.upload.body)
        elif link in self._held:
            self._hold(link, message)
        elif preparation := self._handle(link, message):
            self._hold(link, message)
            self._spawn(self._catch_up(link, preparation))

    def _new_link(self, incarnation: str) -> m.Link:
        if len(incarnation) > limits.NAME:
            raise _past_limit("characters in an incarnation", limits.NAME)
        if len(self._links) >= limits.MEMBERS_PER_STREAM:
            raise _past_limit("members", limits.MEMBERS_PER_STREAM)
        link = self._links[incarnation] = m.Link(self, incarnation)
        return link

    def _count_hello(self, link: m.Link, size: int) -> None:
        """The core keeps each member's latest."""
        size = max(size, _HOLDING_BYTES)
        growth, self._hello_bytes[link] = size - self._hello_bytes.get(link, 0), size
        self._all_hello_bytes += growth
        self._caller.hello_bytes += growth
        if self._all_hello_bytes > limits.MESSAGE_BYTES:
            raise _past_limit("bytes of Hellos", limits.MESSAGE_BYTES)
        if growth > 0 and self._caller.hello_bytes > limits.HELLO_BYTES_PER_TOKEN:
            raise _past_limit("bytes of Hellos for its token", limits.HELLO_BYTES_PER_TOKEN)

    def _hold(self, link: m.Link, message: pb.MemberMessage) -> None:
        self._held.setdefault(link, deque()).append(data := message.SerializeToString())
        self._held_bytes += len(data) + _HOLDING_BYTES
        if self._held_bytes > limits.MESSAGE_BYTES:
            raise _past_limit("bytes waiting for a model spec's upload", limits.MESSAGE_BYTES)

    async def _catch_up(self, link: m.Link, preparation: Preparation | None) -> None:
        held = self._held[link]
        while held:
            try:
                await (preparation() if preparation else asyncio.sleep(0))
                preparation = self._handle(link, pb.MemberMessage.FromString(held[0]))
            except RejectedError as rejected:
                preparation = None
                self._reject(link, pb.MemberMessage.FromString(held[0]), rejected)
            if not preparation:
                self._uploads.pop(link, None)
                self._held_bytes -= len(held.popleft()) + _HOLDING_BYTES
                self._engine.poke()
        del self._held[link]

    def _handle(self, link: m.Link, message: pb.MemberMessage) -> Preparation | None:
        """Deals with the message, or returns what must be done before it is offered again."""
        registry, now = self._registry, self._engine.now()
        try:
            match message.WhichOneof("body"):
                case "hello":
                    hello = decode.hello(link.incarnation, message.hello, now)
                    model, pin = hello.profile.model, hello.stated.get("pinned_model", "")
                    if preparation := (
                        self._uploading(link, model, pin)
                        or self._inspecting(registry.likely_spec(hello), model)
                    ):
                        return preparation
                    self._backlog.messages += 1
                    registry.hello(link, hello, now)
                case "call":
                    return self._handle_call(link, decode.call(message.call), now)
                case "cancel":
                    registry.cancel(link, message.cancel)
                case "progress":
                    report = message.progress
                    registry.progress(link, report.generation, report.rank, report.step, now)
        except RejectedError as rejected:
            self._reject(link, message, rejected)
        return None

    def _handle_call(self, link: m.Link, call: m.Call, now: float) -> Preparation | None:
        if isinstance(call.request, m.Explain) and (trouble := self._engine.store_trouble):
            # Every other reply is stuck behind the write that fails.
            self._send(link.incarnation, m.Reply(call.id, m.Explanation(trouble)))
            return None
        if isinstance(call.request, m.Admit) and (spec := self._registry.spec_of(link)):
            model = call.request.model
            if preparation := self._uploading(link, model) or self._inspecting(spec, model):
                return preparation
        self._backlog.messages += 1
        self._registry.call(link, call, now)
        return None

    def _uploading(self, link: m.Link, *digests: str) -> Preparation | None:
        models = self._engine.models
        for digest in digests:
            if digest and not models.has(digest):
                upload = functools.partial(self._upload, link, digest)
                return functools.partial(models.obtain, digest, upload)
        return None

    def _inspecting(self, spec: JobSpec | None, model: str) -> Preparation | None:
        models, minters = self._engine.models, self._engine.minters
        if spec and model and not models.is_inspected(model, spec):
            return functools.partial(models.prepare, model, spec)
        if spec and spec.minted_by == "coordinator" and not minters.is_probed(spec.id_kind):
            return functools.partial(minters.probe, spec.id_kind)
        return None

    def _upload(self, link: m.Link, digest: str) -> asyncio.Future[bytes]:
        uploads = self._uploads.setdefault(link, {})
        if digest not in uploads:
            uploads[digest] = asyncio.get_running_loop().create_future()
            self._send(link.incarnation, m.ModelWanted(digest))
        return uploads[digest]

    def _reject(self, link: m.Link, message: pb.MemberMessage, rejected: RejectedError) -> None:
        if message.HasField("call"):
            self._send(link.incarnation, m.Reply(message.call.id, rejected.problem))
        else:
            self._registry.closed(link, self._engine.now())
            self._send(link.incarnation, m.Dismissal(rejected.problem))

    async def _write(self) -> None:
        while self._outbox:
            batch, self._outbox = self._outbox[:_BATCH], self._outbox[_BATCH:]
            response = await self._encoded(batch)
            if not self._has_written:
                self._has_written, self._first_write = True, asyncio.current_task()
            # If the stream has broken, `run` is about to find out.
            with contextlib.suppress(
                grpc.aio.BaseError, grpc.aio.AbortError, asyncio.InvalidStateError
            ):
                await self._context.write(response)
            self._first_write = None
        self._writing = False

    async def _encoded(self, batch: list[tuple[str, m.Notice]]) -> bytes:
        response = pb.SessionResponse()
        for incarnation, notice in batch:
            if not isinstance(notice, (m.Placement, m.Admission)):
                notice = await encode.spelled_out(notice, self._engine.models)
            encode.notice(response.messages.add(incarnation=incarnation), notice)
        return response.SerializeToString()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _past_limit(what: str, limit: int) -> RejectedError:
    return RejectedError(Kind.LIMIT_EXCEEDED, f"this stream is past the limit of {limit:,} {what}")

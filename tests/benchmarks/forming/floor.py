"""The least that a grpc.aio server can do: one message in and, once all have come, one out."""

import asyncio
import threading

import grpc
import uvloop

from meshgate._channel import channel_options
from meshgate_coordinator.rpc.options import KEEPALIVE, server_options
from tests.benchmarks.forming.rig import Fleet, serving
from tests.benchmarks.forming.work import RANKS_PER_NODE
from tests.harness import free_address

REPLY = bytes(3 * 128 * RANKS_PER_NODE)


class Server:
    def __init__(self, address, nodes):
        self._missing, started = nodes, threading.Event()
        threading.Thread(target=uvloop.run, args=[self._serve(address, started)]).start()
        started.wait()

    async def _serve(self, address, started):
        self._all_here = asyncio.Event()
        server = grpc.aio.server(options=server_options(KEEPALIVE))
        methods = {"Join": grpc.stream_stream_rpc_method_handler(self._join)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Floor", methods)])
        server.add_insecure_port(address)
        await server.start()
        started.set()
        await server.wait_for_termination()

    async def _join(self, _requests, context):
        await context.read()
        self._missing -= 1
        if not self._missing:
            self._all_here.set()
        await self._all_here.wait()
        await context.write(REPLY)
        await context.read()


class Nodes:
    def __init__(self, indexes, address):
        self._indexes, self._address, self._loop = indexes, address, uvloop.new_event_loop()

    def form(self, nodes):
        async def join():
            channel = grpc.aio.insecure_channel(self._address, channel_options(nodes))
            stream = channel.stream_stream("/Floor/Join")()
            await stream.write(bytes(200))
            assert await stream.read() == REPLY
            return channel, stream

        async def join_all():
            return await asyncio.gather(*(join() for _ in self._indexes))

        self._streams = self._loop.run_until_complete(join_all())


def run(nodes):
    address = free_address()
    with serving(Server, address, nodes) as server, Fleet(Nodes, nodes, address) as fleet:
        return fleet.time(server.pid, "form", nodes)

"""Stands in for a training script. It needs only Python, and reads the variables that torch does.

Rank 0 adds up all the ranks, which shows that each has its own and can reach the master.
"""

import os
import socket
import time

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def gather() -> int:
    family = socket.AF_INET6 if ":" in master[0] else socket.AF_INET
    with socket.create_server(master, family=family) as server:
        peers = [server.accept()[0].makefile("rw") for _ in range(world_size - 1)]
    total = sum(int(peer.readline()) for peer in peers)
    for peer in peers:
        print(total, file=peer, flush=True)
    return total


def contribute() -> int:
    while True:
        try:
            peer = socket.create_connection(master).makefile("rw")
        except ConnectionRefusedError:  # Rank 0 is still starting.
            time.sleep(0.1)
        else:
            print(rank, file=peer, flush=True)
            return int(peer.readline())


total = contribute() if rank else gather()
# One write, so that the lines of ranks that share a log do not mix.
print(f"rank {rank} of {world_size}: the ranks add up to {total}\n", end="")

"""Runs a coordinator and four GPT-2 workers on this machine. One worker has the wrong model."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

WORKER = str(Path(__file__).with_name("worker.py"))
PATIENCE = 200


class Process:
    """A child whose output is shown under its name."""

    def __init__(self, name: str, arguments: list[str], **variables: str) -> None:
        self.name, self.output = name, ""
        self.child = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.spoke = threading.Event()
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        for line in self.child.stdout or ():
            self.output += line
            sys.stdout.write(f"{self.name:>11} | {line}")
            self.spoke.set()
        self.spoke.set()

    def wait(self) -> int:
        code = self.child.wait(PATIENCE)
        self._reader.join()
        return code

    def close(self) -> None:
        self.child.terminate()
        self.wait()


def main(cleanup: contextlib.ExitStack) -> None:
    store = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "demo.db")
    print("1. A coordinator starts, on SQLite.")
    serve = ["-m", "meshgate_coordinator", "--listen", "127.0.0.1:0", "--store", f"sqlite:{store}"]
    coordinator = cleanup.enter_context(contextlib.closing(Process("coordinator", serve)))
    coordinator.spoke.wait(PATIENCE)
    if not (listening := re.search(r"listening on (\S+)", coordinator.output)):
        sys.exit("The coordinator did not start.")

    def start_worker(name: str, *flags: str) -> Process:
        worker = Process(
            name,
            [WORKER, *flags],
            MESHGATE_COORDINATOR=listening[1],
            MESHGATE_NAME=name,
            GLOO_SOCKET_IFNAME=socket.if_indextoname(1),  # Loopback.
            OMP_NUM_THREADS="1",
        )
        return cleanup.enter_context(contextlib.closing(worker))

    print("\n2. Four workers join on dp=2,tp=2. node-3 has float16 and relu by mistake.")
    workers = [start_worker(f"node-{index}") for index in range(3)]
    odd_one = start_worker("node-3", "--dtype", "float16", "--activation", "relu")
    if odd_one.wait() == 0 or "ModelMismatchError" not in odd_one.output:
        sys.exit("node-3 should have been refused.")

    print("\n3. A correct node-3 replaces it. All four build a DeviceMesh and train over gloo.")
    workers.append(start_worker("node-3"))
    if any(worker.wait() for worker in workers):
        sys.exit("A worker failed.")

    print("\n4. The replicas saw different data, so only working collectives keep them equal.")
    output = "".join(worker.output for worker in workers)
    for shard in (0, 1):
        first, second = re.findall(rf"weights of shard {shard}: (\w+)", output)
        print(f"   tp shard {shard}: {first} {'==' if first == second else '!='} {second}")
        if first != second:
            sys.exit("The replicas have drifted apart.")
    print("   The weights are equal across replicas.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with contextlib.ExitStack() as stack:
        main(stack)

"""An all-reduce over NCCL with no framework. Each rank needs a GPU of its own.

    meshgate-coordinator &
    meshgate run --coordinator 127.0.0.1:29600 --job sum --topology dp=2 --id-kind nccl \
        --nproc-per-node 2 -- python examples/nccl/all_reduce.py

With `--mint coordinator`, the coordinator makes the ID in place of the group's first rank.
"""

import nccl.core
import numpy
from cuda.core import LegacyPinnedMemoryResource

import meshgate
import meshgate.nccl
from meshgate.collectives import Collective

BYTES = 1024


def main() -> None:
    with meshgate.join(id_kind="nccl") as worker:
        group = worker.group("dp")
        group.declare(Collective("all_reduce", "int8", "sum"))
        communicator = meshgate.nccl.init_communicator(group)

        # A bare buffer counts as int8. A torch tensor or a CuPy array goes in the same way.
        stream = communicator.device.create_stream()
        on_gpu = nccl.core.mem_alloc(BYTES)
        on_host = LegacyPinnedMemoryResource().allocate(on_gpu.size)
        on_gpu.fill(group.rank + 1, stream=stream)
        communicator.allreduce(on_gpu, on_gpu, nccl.core.SUM, stream=stream)
        on_gpu.copy_to(on_host, stream=stream)
        stream.sync()

        print(f"rank {worker.rank} has {numpy.unique(numpy.from_dlpack(on_host)).tolist()}")
        communicator.destroy()


if __name__ == "__main__":
    main()

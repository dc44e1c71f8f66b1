"""How the work on a spec grows with its size, and how long it holds up an event loop.

Run as `.venv/bin/python tests/benchmarks/spec_size.py`.
"""

import asyncio
import time

from tabulate import tabulate

from meshgate.specs import ModelSpec, Module, Policy, Tensor, diff, summarize

POLICY = Policy(("*.cache_dir",), (("float16", "bfloat16"),), (("model", "decoder"),))


def mixture_of_experts(entries, dtype):
    """About that many entries, of which three in seven are tensors."""

    def linear():
        weight = Tensor("parameter", (2048, 7168), dtype, trainable=True)
        return Module("Linear", {"in_features": "7168", "out_features": "2048"}, {"weight": weight})

    def listed(count, make):
        return Module("ModuleList", {}, {str(i): make() for i in range(count)}, "module_list")

    def expert():
        return Module("MLP", {}, {name: linear() for name in ("gate_proj", "up_proj", "down_proj")})

    def layer():
        return Module("Layer", {}, {"experts": listed(entries // 420 + 1, expert)})

    return ModelSpec(
        Module("MoE", {}, {"model": Module("Body", {}, {"layers": listed(60, layer)})})
    )


async def measure(work):
    """Seconds that `work` takes in a thread, and the event loop's longest pause meanwhile."""
    start = last = time.perf_counter()
    task = asyncio.create_task(asyncio.to_thread(work))
    pause = 0.0
    while not task.done():
        await asyncio.wait([task], timeout=0.001)
        pause, last = max(pause, time.perf_counter() - last), time.perf_counter()
    task.result()
    return last - start, pause


def measure_all(entries):
    a, b = (mixture_of_experts(entries, dtype) for dtype in ("bfloat16", "float16"))
    blob = a.to_bytes()
    print(f"{entries:,} entries: {len(blob) / 1000:.0f} KB on the wire")
    steps = {
        "digest": lambda: a.digest,
        "diff and summary, every tensor differing": lambda: summarize(diff(a, b)),
        "to_bytes": a.to_bytes,
        "from_bytes": lambda: ModelSpec.from_bytes(blob),
        "a policy of all three sorts": lambda: POLICY.apply(a),
    }
    return {name: asyncio.run(measure(work)) for name, work in steps.items()}


if __name__ == "__main__":
    small, large = measure_all(9_000), measure_all(90_000)
    rows = [(name, took, took / small[name][0], pause) for name, (took, pause) in large.items()]
    print(tabulate(rows, ["", "seconds", "times as long", "longest pause"], floatfmt=".2f"))

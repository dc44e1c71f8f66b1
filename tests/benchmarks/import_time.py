"""What `import meshgate` costs on top of `import grpc`, in new processes."""

import statistics
import subprocess
import sys

RUNS = 15
SCRIPT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"

seconds = {"grpc": [], "meshgate": []}
for _ in range(RUNS):
    for module, samples in seconds.items():
        samples.append(
            float(subprocess.check_output([sys.executable, "-c", SCRIPT.format(module)]))
        )
grpc, meshgate = map(statistics.median, seconds.values())
print(f"import grpc {grpc:.3f} s, import meshgate {meshgate:.3f} s: {meshgate - grpc:+.3f} s")

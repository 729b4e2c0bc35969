"""`python -m benchmarks.mxfp8`: the step of `benchmarks.chains` in bf16 and MXFP8, bound by the host link."""

import tempfile
from pathlib import Path

from benchmarks.chains import MODEL, arrange, time_step
from benchmarks.rows import read_rows
from benchmarks.workloads import Workload
from headrace.planner.hardware import load_hardware
from headrace.train.build import load_state

_ROWS = 2


def compare(folder: Path) -> None:
    files, seconds = Workload(MODEL, _ROWS, 4096, accumulation=1, steps=0).write(folder, False, "fp32").data, []
    for weight_format in ("native", "mxfp8"):
        run_config = arrange(folder, _ROWS, "full", streamed=True, weight_format=weight_format)
        times = time_step(
            run_config, load_state(run_config).storage, None, read_rows(run_config, files), 5, load_hardware("h100")
        )
        seconds.append(times["measured"])
        print(f"{weight_format:8}{1000 * seconds[-1]:6.0f} ms (simulated {1000 * times['simulated']:.0f})", flush=True)
    print(f"ratio {seconds[0] / seconds[1]:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch))

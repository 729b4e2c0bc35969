import os
import re
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "recipes" / "slurm.sh"


def test_torchrun_leaves_the_ranks_all_the_time_between_slurms_signal_and_the_limit(tmp_path):
    for name, body in {"scontrol": "echo first", "srun": "printenv TORCH_ELASTIC_SHUTDOWN_TIMEOUT"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {f"SLURM_{key}": "1" for key in ("JOB_NODELIST", "JOB_NUM_NODES", "JOB_ID", "GPUS_ON_NODE", "CPUS_ON_NODE")}
    time_out = subprocess.check_output(["bash", SCRIPT], env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    (notice,) = re.findall(r"^#SBATCH --signal=TERM@(\d+)$", SCRIPT.read_text(), re.MULTILINE)
    assert int(time_out) >= int(notice) > 30

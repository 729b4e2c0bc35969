"""`python -m benchmarks.jobs JOB...`: runs as users start them, through `headrace train` with few options.

The planner chooses the micro-batch, what is recomputed and what is offloaded. Chats are packed documents of 50 to 2,000
tokens, whose second halves are targets. Padding is not counted.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.offload import measure
from benchmarks.workloads import SLICE, WARMUP_STEPS, WHOLE_MODELS, WORKLOADS, write_tokens
from headrace.config import Options


class Job(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]
    rows: int = 8
    seq_len: int = 2048
    chats: bool = True  # Otherwise a row is one document.
    steps: int = 5  # timed, after the warm-up

    def write(self, folder: Path) -> Options:
        """Writes the config and the data, and returns the options of the run."""
        model = folder / "config.json"
        data = folder / "data.jsonl"
        steps = WARMUP_STEPS + self.steps
        model.write_text(json.dumps(self.config))
        write_tokens(data, steps * self.rows, self.seq_len, self.config["vocab_size"], self.chats, self.chats)
        return Options(
            model=str(model),
            data=(str(data),),
            output_dir=str(folder / "run"),
            seq_len=self.seq_len,
            global_batch_size=self.rows,
            max_steps=steps,
            no_export=True,
            **self.options,
        )


_QWEN3 = WHOLE_MODELS["Qwen/Qwen3-30B-A3B"]
_DESKTOP = {"lora_rank": 8, "weight_format": "nvfp4", "gpu_memory": "24GiB"}
_BF16_STATE = {"optimizer_state": "bf16", "aux_loss_coef": 0.0}
JOBS = {
    "lora": Job(_QWEN3, {"lora_rank": 16}),
    "lora-fp8": Job(_QWEN3, {"lora_rank": 16, "matmul": "fp8"}),
    "oss-lora": Job(WHOLE_MODELS["openai/gpt-oss-20b"], {"lora_rank": 16}),
    "desktop": Job(_QWEN3, _DESKTOP),
    "desktop-2": Job(_QWEN3, _DESKTOP, rows=2, steps=10),
    "hybrid-desktop": Job(WHOLE_MODELS["Qwen/Qwen3.5-35B-A3B"], _DESKTOP | {"matmul": "fp8"}),
    "slice-fp8": Job(SLICE, _BF16_STATE | {"matmul": "fp8"}, rows=16, seq_len=4096, chats=False, steps=10),
    "small-batch": Job(WORKLOADS["small-batch"].config, _BF16_STATE, rows=1, seq_len=1024, chats=False, steps=40),
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    for name in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, ["headrace", "train"], JOBS[name].write(Path(scratch)), WARMUP_STEPS)

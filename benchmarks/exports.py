"""`python -m benchmarks.exports MODEL TRAIN TEST`: how much of a run's held-out gain its export keeps. A CPU is enough.

MODEL is a dense model in bf16. TRAIN and TEST are JSON Lines with `prompt` and `response`; DPO has the pairs of
`benchmarks.lessons`. Each run has the default learning rate. Its gain is the fall in loss, or DPO's reward margin.
transformers scores the fp32 master weights, final/, and the master weights rounded to nearest, all in fp32.

`fp8-source` is LoRA on a copy of MODEL whose projections were quantised to block FP8, and requantises the result.
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer, logging

from benchmarks.lessons import HELD_OUT_PAIRS, TRAINING_PAIRS
from benchmarks.scoring import load_fp32, mean_logprob, reward_margins
from headrace import Options, Session, fit, save_model
from headrace.checkpoint.formats import fp8
from headrace.kernels.basic.rounding import dither_offset

Tensors = Mapping[str, Tensor]
_TUNING = {"lora_rank": 8, "seq_len": 256, "global_batch_size": 1, "max_steps": 25}
RUNS: dict[str, dict[str, Any]] = {
    "lora": _TUNING,
    "lora-dpo": {"objective": "dpo", "lora_rank": 8},
    "whole-dpo": {"objective": "dpo"},
    "fp8-source": _TUNING,
}


def through_fp8(tensors: Tensors, nearest: bool) -> Tensors:
    """The tensors with their projections quantised to block FP8 and back, rounded as by `convert` or to nearest."""
    result = dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        x = tensors[name].float()
        scales = fp8.scales_of(x).repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(x), : x.shape[1]]
        codes = (x / scales).to(torch.float8_e4m3fn) if nearest else fp8.quantize(x, dither_offset(None, name))
        result[name] = codes.float() * scales
    return result


def save_fp8_source(model: str, folder: Path) -> str:
    """Saves the model as `convert` would dequantise an FP8 release of it, and returns the folder."""
    tensors = through_fp8(load_fp32(model).state_dict(), nearest=True)
    save_model({name: x.bfloat16() for name, x in tensors.items()}, model, folder)
    return str(folder)


def train(options: dict[str, Any], data: Any, folder: Path) -> tuple[Tensors, Tensors]:
    """Trains a run, and returns its master weights and the weights of its final/."""
    with contextlib.redirect_stdout(io.StringIO()):
        result = fit(Options(**options, data=data, output_dir=str(folder), save_steps=10**9, share_prefixes=False))
        checkpoint = folder / f"checkpoint-{result.metrics['step']}"
        with Session(Options(model=options["model"], seq_len=64), checkpoint) as session:
            masters = dict(session.weights(dtype=torch.float32))
    return masters, {
        name: x for file in (folder / "final").glob("*.safetensors") for name, x in load_file(file).items()
    }


def gain_over(base: str, score: Callable[[Any], Tensor]) -> Callable[[Tensors], float]:
    model = load_fp32(base)
    before = score(model).mean()

    def gain(tensors: Tensors) -> float:
        assert not model.load_state_dict(tensors, strict=False).unexpected_keys
        return (score(model).mean() - before).item()

    return gain


def measure(name: str, model: str, dtype: str, train_file: Path, test_file: Path, scratch: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = save_fp8_source(model, scratch / "base") if name == "fp8-source" else model
    options = RUNS[name] | {"model": base, "dtype": dtype}
    if options.get("objective") == "dpo":
        masters, final = train(options, TRAINING_PAIRS, scratch / "run")
        gain = gain_over(base, lambda x: reward_margins(x, tokenizer, HELD_OUT_PAIRS))
    else:
        records = [json.loads(line) for line in test_file.read_text().splitlines()]
        masters, final = train(options, str(train_file), scratch / "run")
        gain = gain_over(base, lambda x: mean_logprob(x, tokenizer, records))
    if name == "fp8-source":
        forms = {"FP8 again": through_fp8(final, nearest=False), "nearest": through_fp8(final, nearest=True)}
    else:
        forms = {"final/": final, "nearest": {key: x.bfloat16() for key, x in masters.items()}}
    whole = gain(masters)
    shares = ", ".join(f"{form} keeps {gain(tensors) / whole:.1%}" for form, tensors in forms.items())
    return f"{name} in {dtype}: the master weights gain {whole:.5f}, {shares}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16", "float32"])
    given = parser.parse_args()
    logging.disable_progress_bar()
    for name in given.runs:
        for dtype in given.dtypes:
            with tempfile.TemporaryDirectory() as scratch:
                print(measure(name, given.model, dtype, given.train, given.test, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()

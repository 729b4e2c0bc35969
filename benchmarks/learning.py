"""`python -m benchmarks.learning TEXT_FILE`: do fewer bits, the early update and Muon learn as well as the defaults?

A small MoE learns the text's characters from random weights. A variant passes if its export's loss on the last tenth of
the text, as the mean of three seeds, has fallen by at least 40% and is within 2% of fp32's. Muon is compared with
AdamW, each at its best of three learning rates, and may be at most 2% behind, also with 8-bit state.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace import Options, evaluate, fit

_EARLY = {"early_update": True, "max_grad_norm": 0.0}
ROWS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "bf16": {"optimizer_state": "bf16"},
    "8bit": {"optimizer_state": "8bit"},
    "early": _EARLY,
    "8bit-early": {"optimizer_state": "8bit", **_EARLY},
    "mxfp8": {"weight_format": "mxfp8"},
    "fp8-gemms": {"matmul": "fp8"},
    "mxfp8-gemms": {"matmul": "mxfp8"},
}
RATES = (1e-3, 3e-3, 1e-2)
STEPS, LEAST_FALL, MOST_DIFFERENCE = 300, 0.4, 0.02
WIDTH = 256  # Such a matrix row fills one block of 8-bit optimizer state. FC2's rows are shorter.
CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
}
SEQ_LEN, BATCH = 64, 16


def prepare(text: str, folder: Path, device: str | None, width: int) -> Options:
    """Writes the config and the data. The vocabulary is the text's own, since unused tokens would be an easy fall."""
    vocabulary = {character: token for token, character in enumerate(sorted(set(text)))}
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": len(vocabulary), "hidden_size": width}))
    ids = [vocabulary[character] for character in text]
    lines = [json.dumps({"input_ids": ids[start : start + SEQ_LEN]}) + "\n" for start in range(0, len(ids), SEQ_LEN)]
    cut = len(lines) * 9 // 10
    (folder / "train.jsonl").write_text("".join(lines[:cut]))
    (folder / "held_out.jsonl").write_text("".join(lines[cut:]))
    settings: dict[str, Any] = {"device": device, "dtype": "bfloat16", "max_steps": STEPS}
    settings |= {"seq_len": SEQ_LEN, "global_batch_size": BATCH, "micro_batch_size": BATCH}
    settings |= {"learning_rate": 2e-3, "lr_scheduler": "cosine", "warmup_steps": 20, "weight_decay": 0.1}
    data, held_out = (str(folder / "train.jsonl"),), (str(folder / "held_out.jsonl"),)
    return Options(model=str(folder / "config.json"), data=data, eval_data=held_out, **settings)


def held_out_losses(options: Options, seeds: Sequence[int], **changes: Any) -> list[float]:
    """The held-out loss of each seed's export, scored with unquantised weights and GEMMs."""
    losses = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            result = fit(dataclasses.replace(options, output_dir=folder, seed=seed, eval_data=(), **changes))
            scoring = Options(model=str(result.model), data=options.eval_data, device=options.device, seq_len=SEQ_LEN)
            if options.device == "cpu":  # It would take one short sequence at a time.
                scoring = dataclasses.replace(scoring, micro_batch_size=BATCH)
            losses.append(evaluate(scoring).loss)
    return losses


class Table:
    """Runs variants, and prints a line for each."""

    def __init__(self, options: Options, seeds: Sequence[int]) -> None:
        self.options = options
        self.seeds = seeds
        self.untrained = statistics.mean(held_out_losses(options, seeds, max_steps=1, warmup_steps=0, learning_rate=0))
        print(f"Held-out loss after {STEPS} steps, from {self.untrained:.4f}")
        print(f"{'':20}{''.join(f'seed {seed}'.rjust(9) for seed in seeds)}{'mean':>9}{'fall':>9}{'to base':>9}")

    def fall(self, loss: float) -> float:
        return 1 - loss / self.untrained

    def passes(self, loss: float, difference: float) -> bool:
        return self.fall(loss) >= LEAST_FALL and difference <= MOST_DIFFERENCE

    def add(self, name: str, base: float | None, **changes: Any) -> float:
        """The variant's mean loss. Its line compares that with `base`."""
        losses = held_out_losses(self.options, self.seeds, **changes)
        mean = statistics.mean(losses)
        difference = f"{mean / base - 1:+9.2%}" if base else ""
        print(f"{name:20}{''.join(f'{x:9.4f}' for x in (*losses, mean))}{self.fall(mean):9.1%}{difference}", flush=True)
        return mean


def compare_precisions(table: Table, names: Sequence[str]) -> list[str]:
    """The variants that miss the bar. Their base is fp32."""
    base = table.add("fp32", None)
    means = {"fp32": base} | {name: table.add(name, base, **ROWS[name]) for name in names if name != "fp32"}
    return [name for name, mean in means.items() if not table.passes(mean, abs(mean / base - 1))]


def compare_optimizers(table: Table, rates: Sequence[float]) -> list[str]:
    """The variants of Muon that miss the bar. Their base is AdamW at its best rate."""
    base = min(table.add(f"adamw {rate:g}", None, learning_rate=rate) for rate in rates)
    best, rate = min((table.add(f"muon {rate:g}", base, optimizer="muon", learning_rate=rate), rate) for rate in rates)
    in_8_bits = table.add(f"muon {rate:g}, 8bit", base, optimizer="muon", learning_rate=rate, optimizer_state="8bit")
    means = {"muon": best, "muon, 8bit": in_8_bits}
    return [name for name, mean in means.items() if not table.passes(mean, mean / base - 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, "muon"], default=[*ROWS, "muon"], help="each with its base"
    )
    parser.add_argument("--rates", nargs="+", type=float, default=RATES, help="for AdamW and Muon")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--width", type=int, default=WIDTH, help="the model's hidden size")
    parser.add_argument("--device", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    precisions = [name for name in arguments.rows if name in ROWS]
    with tempfile.TemporaryDirectory() as folder:
        options = prepare(
            arguments.text_file.read_text(encoding="utf-8"), Path(folder), arguments.device, arguments.width
        )
        table = Table(options, arguments.seeds)
        missed = compare_precisions(table, precisions) if precisions else []
        missed += compare_optimizers(table, arguments.rates) if "muon" in arguments.rows else []
    if missed:
        raise SystemExit(f"Missed the bar: {', '.join(missed)}")


if __name__ == "__main__":
    main()

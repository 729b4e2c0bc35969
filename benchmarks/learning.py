"""`python -m benchmarks.learning TEXT_FILE`: do fewer bits, or the early update, learn as well as the defaults?

A small MoE learns the text's characters from random weights. A variant passes if its export's loss on the last tenth of
the text, as the mean of three seeds, has fallen by at least 40% and is within 2% of fp32's.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import statistics
import tempfile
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
SEEDS, STEPS, LEAST_FALL, MOST_DIFFERENCE = (0, 1, 2), 300, 0.4, 0.02
# A matrix row of 256 fills one block of 8-bit optimizer state. FC2's rows are shorter.
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 256,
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


def prepare(text: str, folder: Path, device: str | None) -> Options:
    """Writes the config and the data. The vocabulary is the text's own, since unused tokens would be an easy fall."""
    vocabulary = {character: token for token, character in enumerate(sorted(set(text)))}
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": len(vocabulary)}))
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


def held_out_losses(options: Options, **changes: Any) -> list[float]:
    """The held-out loss of each seed's export, scored with unquantised weights and GEMMs."""
    losses = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            result = fit(dataclasses.replace(options, output_dir=folder, seed=seed, eval_data=(), **changes))
            scoring = Options(model=str(result.model), data=options.eval_data, device=options.device, seq_len=SEQ_LEN)
            losses.append(evaluate(scoring).loss)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS), help="fp32 always runs")
    parser.add_argument("--device", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    means, missed = {}, []
    with tempfile.TemporaryDirectory() as folder:
        options = prepare(arguments.text_file.read_text(encoding="utf-8"), Path(folder), arguments.device)
        untrained = statistics.mean(held_out_losses(options, max_steps=1, warmup_steps=0, learning_rate=0.0))
        print(f"Held-out loss after {STEPS} steps, from {untrained:.4f}")
        print(f"{'':12}{''.join(f'seed {seed}'.rjust(9) for seed in SEEDS)}{'mean':>9}{'fall':>9}{'to fp32':>9}")
        for name in dict.fromkeys(["fp32", *arguments.rows]):
            losses = held_out_losses(options, **ROWS[name])
            means[name] = mean = statistics.mean(losses)
            fall, difference = 1 - mean / untrained, mean / means["fp32"] - 1
            print(f"{name:12}{''.join(f'{x:9.4f}' for x in (*losses, mean))}{fall:9.1%}{difference:+9.2%}", flush=True)
            if not (fall >= LEAST_FALL and abs(difference) <= MOST_DIFFERENCE):
                missed.append(name)
    if missed:
        raise SystemExit(f"Missed the bar: {', '.join(missed)}")


if __name__ == "__main__":
    main()

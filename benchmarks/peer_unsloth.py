"""The peer for LoRA: Unsloth's `FastModel` in a plain loop, with fused AdamW and clipping.

`python -m benchmarks.peer_unsloth RUN.yaml` trains on that run's sequences, in its order, and writes metrics.jsonl.
It loads the experts in 4 bits if the run quantises them.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def _write_model(run_file: Path, folder: Path) -> None:
    """Saves random weights, which Unsloth needs. A separate process lets Unsloth be imported before transformers."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from benchmarks.rows import adapter_targets, read_rows
    from headrace.config import load_options
    from headrace.data import Order
    from headrace.train.build import build_config

    run_config = build_config(load_options(run_file, {}))
    options, rows = run_config.options, read_rows(run_config)
    if rows.documents_per_sequence.max() > 1 or run_config.strategy.micro_batches > 1:
        sys.exit("This peer takes one micro-batch, of rows that are one document each.")
    with run_config.device:
        AutoModelForCausalLM.from_config(run_config.model.spec.config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "<eos>": 2}, unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    order = Order(len(rows), options.batch_sequences, options.seed)
    run = {
        "steps": [rows.take(order.batch(step)).tokens.tolist() for step in range(options.max_steps or 0)],
        "adapters": {"r": options.lora_rank, "lora_alpha": options.lora_alpha, **adapter_targets(run_config)},
        "checkpointing": "unsloth" if options.recompute else False,
        "four_bits": options.weight_format == "nvfp4",
        "output_dir": options.output_dir,
    }
    (folder / "run.json").write_text(json.dumps(run))


def _load(folder: Path, run: dict[str, Any]) -> Any:
    os.environ |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    from unsloth import FastModel

    shared = {"max_seq_length": len(run["steps"][0][0]), "use_gradient_checkpointing": run["checkpointing"]}
    model, _ = FastModel.from_pretrained(str(folder), load_in_4bit=run["four_bits"], **shared)
    return FastModel.get_peft_model(model, **run["adapters"], **shared).train()


def _train(model: Any, run: dict[str, Any]) -> None:
    import torch

    trained = [x for x in model.parameters() if x.requires_grad]
    print(f"Unsloth trains {sum(x.numel() for x in trained):,} parameters", file=sys.stderr)
    optimizer, records = torch.optim.AdamW(trained, 1e-5, (0.9, 0.95), weight_decay=0, fused=True), []
    torch.cuda.reset_peak_memory_stats()
    for tokens in torch.tensor(run["steps"], device="cuda"):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.item()
        records.append(
            {"loss": total, "seconds": time.perf_counter(), "peak_memory": torch.cuda.max_memory_allocated()}
        )
    Path(run["output_dir"]).mkdir()
    Path(run["output_dir"], "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def main(run_file: Path, folder: Path) -> None:
    writer = multiprocessing.get_context("spawn").Process(target=_write_model, args=(run_file, folder))
    writer.start()
    writer.join()
    if writer.exitcode:
        sys.exit(writer.exitcode)
    run = json.loads((folder / "run.json").read_text())
    os.chdir(folder)  # Unsloth writes its compiled code where it is run.
    _train(_load(folder, run), run)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))

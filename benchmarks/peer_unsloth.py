"""The peer for LoRA: Unsloth's `FastModel` in a plain loop, with fused AdamW and clipping.

`python -m benchmarks.peer_unsloth RUN.yaml` trains on that run's sequences, in its order, and writes metrics.jsonl.
It loads the experts in 4 bits if the run quantises them. Images are decoded and uploaded before the clock starts.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_IMAGE_TOKENS = {"<|image_pad|>": "image", "<|video_pad|>": "video"}
_IMAGE_TOKENS |= {"<|vision_start|>": "vision_start", "<|vision_end|>": "vision_end"}


def _write_processor(vision: Any, folder: Path) -> None:
    """Unsloth loads a whole processor with any model that has a tower."""
    names = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(vision.settings | names))
    video = {"processor_class": "Qwen3VLProcessor", "video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(vision.settings | video))
    (folder / "chat_template.jinja").write_text("{% for x in messages %}{{ x.content }}{% endfor %}")


def _step_inputs(batch: Any, vision: Any) -> dict[str, Any]:
    """The arguments of transformers' model for a step's sequences, on the host."""
    import torch

    from benchmarks.peer_tower import peer_images

    tokens = torch.from_numpy(batch.tokens).long()
    if not any(batch.images):
        return {"input_ids": tokens, "labels": tokens}
    pixel_values, image_grid_thw, _ = peer_images(batch, torch.device("cpu"), torch.bfloat16)
    is_image = tokens == vision.image_token
    return {
        "input_ids": tokens,
        "labels": tokens.masked_fill(is_image, -100),
        "mm_token_type_ids": is_image.int(),
        "pixel_values": pixel_values,
        "image_grid_thw": image_grid_thw,
    }


def _write_model(run_file: Path, folder: Path) -> None:
    """Saves random weights, which Unsloth needs. A separate process lets Unsloth be imported before transformers."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

    from benchmarks.rows import adapter_targets, read_rows
    from headrace.config import load_options
    from headrace.data import Order
    from headrace.train.build import build_config

    run_config = build_config(load_options(run_file, {}))
    options, rows = run_config.options, read_rows(run_config)
    if rows.documents_per_sequence.max() > 1 or run_config.strategy.micro_batches > 1:
        sys.exit("This peer takes one micro-batch, of rows that are one document each.")
    spec = run_config.model.spec
    vision = spec.vision
    with run_config.device:
        auto_class: Any = AutoModelForImageTextToText if vision else AutoModelForCausalLM
        auto_class.from_config(vision.config if vision else spec.config, dtype=torch.bfloat16).save_pretrained(folder)
    vocabulary = {"<pad>": 0, "<unk>": 1, "<eos>": 2}
    if vision:
        vocabulary |= {token: getattr(vision.config, f"{name}_token_id") for token, name in _IMAGE_TOKENS.items()}
        _write_processor(vision, folder)
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    order = Order(len(rows), options.batch_sequences, options.seed)
    for step in range(options.max_steps or 0):
        inputs = _step_inputs(rows.take(order.batch(step)), vision)
        save_file({name: x.clone() for name, x in inputs.items()}, folder / f"step-{step}.inputs")
    run = {
        "steps": options.max_steps,
        "seq_len": options.seq_len,
        "adapters": {"r": options.lora_rank, "lora_alpha": options.lora_alpha, **adapter_targets(run_config)},
        "checkpointing": "unsloth" if options.recompute else False,
        "four_bits": options.weight_format == "nvfp4",
        "output_dir": options.output_dir,
    }
    (folder / "run.json").write_text(json.dumps(run))


def _load(folder: Path, run: dict[str, Any]) -> Any:
    os.environ |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    from unsloth import FastModel

    shared = {"max_seq_length": run["seq_len"], "use_gradient_checkpointing": run["checkpointing"]}
    model, _ = FastModel.from_pretrained(str(folder), load_in_4bit=run["four_bits"], **shared)
    return FastModel.get_peft_model(model, **run["adapters"], **shared).train()


def _train(model: Any, run: dict[str, Any], folder: Path) -> None:
    import torch
    from safetensors.torch import load_file

    if any(x.requires_grad and ".visual." in name for name, x in model.named_parameters()):
        sys.exit("Unsloth would train the tower, which headrace keeps frozen.")
    steps = [load_file(folder / f"step-{step}.inputs", "cuda") for step in range(run["steps"])]
    trained = [x for x in model.parameters() if x.requires_grad]
    print(f"Unsloth trains {sum(x.numel() for x in trained):,} parameters", file=sys.stderr)
    optimizer, records = torch.optim.AdamW(trained, 1e-5, (0.9, 0.95), weight_decay=0, fused=True), []
    torch.cuda.reset_peak_memory_stats()
    for inputs in steps:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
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
    _train(_load(folder, run), run, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))

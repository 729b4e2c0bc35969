"""`headrace demo`: trains a small MoE on the text beside this file, and lets transformers sample from the export."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Literal

from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from headrace.config import Options
from headrace.errors import UserError
from headrace.runtime.device import choose_device
from headrace.train.logs.run_folder import check_unused
from headrace.train.run import run_training

_TEXT = Path(__file__).with_name("demo.txt")
_END = "<|endoftext|>"
_STEPS = 200
_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 512,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}


def _write_source(folder: Path) -> None:
    """Writes a bare config, and a tokenizer that is trained on the text."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(_CONFIG, indent=2))
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from error
    trained = ByteLevelBPETokenizer()
    trained.train([str(_TEXT)], vocab_size=_CONFIG["vocab_size"], special_tokens=[_END], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(trained.to_str()), eos_token=_END).save_pretrained(
        folder
    )


def _sample(folder: Path) -> str:
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer(" ".join(_TEXT.read_text().split(" ")[:3]), return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=100, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return str(tokenizer.decode(output[0], skip_special_tokens=True))


def _device() -> Literal["cpu", "cuda"]:
    """The GPU if it can be used, and otherwise the CPU, on which the demo is quick too."""
    try:
        return choose_device(None)
    except UserError as error:
        print(f"warning: The demo runs on the CPU, but `headrace train` would say: {error}", file=sys.stderr)
        return "cpu"


def run_demo(output_dir: Path | None) -> None:
    device = _device()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (output_dir or Path(scratch)).expanduser()
        check_unused(folder)
        source = folder / "demo-source"
        if source.exists():
            raise UserError(f"{source} is in the way. Remove it, or choose another --output-dir.")
        _write_source(source)
        run_training(
            Options(
                model=str(source / "config.json"),
                tokenizer=str(source),
                data=(str(_TEXT),),
                output_dir=str(folder),
                device=device,
                dtype="bfloat16" if device == "cuda" else "float32",  # Many CPUs only emulate bf16.
                seq_len=128,
                global_batch_size=8,
                micro_batch_size=8,
                max_steps=_STEPS,
                learning_rate=5e-3,
                warmup_steps=_STEPS // 10,
            )
        )
        print("\nA sample from the exported model, which has learned its short text by heart:\n")
        print(_sample(folder / "final") + "\n")
        if output_dir is None:
            print("The run was temporary. Pass --output-dir to keep it.")

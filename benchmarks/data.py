"""Time and memory of loading data, at the first start and at the second: `python -m benchmarks.data`.

Each start is a fresh process that does what `headrace train` does up to the first batch. Memory is the sum of the
proportional set sizes of that process and its workers, sampled five times a second: a page that several share counts
once, a page of the cache counts while it is mapped, and the kernel's page cache does not count otherwise. Linux only.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_WORDS = 8000
TINY_MODEL = {
    "model_type": "qwen3_moe",
    **{"vocab_size": 262144, "hidden_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 2048},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def make_words() -> list[str]:
    random = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    return sorted({"".join(random.choice(letters, random.integers(2, 8))) for _ in range(_WORDS)})


def write_tokenizer(folder: Path, words: list[str], template: str | None) -> None:
    """Writes a word-level tokenizer. It is several times as fast as BPE, so the rest of the pipeline weighs more."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<eos>", *words])}, "<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(sorted(set(re.findall(r"<\|[^<>\s]+>|<[^<>\s]+\|>", template or ""))))
    folder.mkdir()
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_data(file: Path, words: list[str], size: int) -> None:
    """Writes texts and prompt-response pairs in alternating thousands, with a long-tailed median of 700 characters."""
    random = np.random.default_rng(1)
    pool = " ".join(random.choice(words, 1_000_000))
    with file.open("w") as output:
        while output.tell() < size:
            for pairs in (False, True):
                lengths = random.lognormal(np.log(700), 0.8, 1000).astype(int) + 40
                for start, length in zip(random.integers(len(pool) // 2, size=1000), lengths, strict=True):
                    text = pool[pool.index(" ", start) + 1 : pool.index(" ", start + length)]
                    prompt, _, response = text.partition(" a")
                    record = {"prompt": prompt, "response": "a" + response} if pairs else {"text": text}
                    output.write(json.dumps(record) + "\n")


def write_chats(file: Path, words: list[str], size: int, with_tools: bool) -> None:
    """Writes chats of one to three questions. With tools, a chat has three, and up to two tool calls a question."""
    random = np.random.default_rng(2)
    pool = random.choice(words, 1_000_000).tolist()

    def text(median: float) -> str:
        start = random.integers(len(pool) // 2)
        return " ".join(pool[start : start + 1 + int(random.lognormal(np.log(median), 0.8))])

    def tool() -> dict[str, Any]:
        properties = {text(0.1): {"type": "string", "description": text(8)} for _ in range(random.integers(1, 4))}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return {"type": "function", "function": {"name": text(0.1), "description": text(12), "parameters": parameters}}

    with file.open("w") as output:
        while output.tell() < size:
            tools = [tool() for _ in range(3 * with_tools)]
            messages: list[dict[str, Any]] = []
            for _ in range(random.integers(1, 4)):
                messages.append({"role": "user", "content": text(30)})
                for _ in range(random.integers(3) * with_tools):
                    function = tools[random.integers(3)]["function"]
                    arguments = {name: text(2) for name in function["parameters"]["properties"]}
                    call = {"id": f"{random.integers(10**9):09}", "name": function["name"], "arguments": arguments}
                    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                    messages.append({"role": "tool", "content": text(40), "tool_call_id": call["id"]})
                messages.append({"role": "assistant", "content": text(100)})
            output.write(json.dumps({"messages": messages, "tools": tools}) + "\n")


def load(folder: Path, tokenizer: str) -> None:
    from benchmarks.rows import read_rows
    from headrace.config import Options
    from headrace.data import Order
    from headrace.train.build import build_config

    paths = {"model": str(folder / "config.json"), "tokenizer": tokenizer, "data_cache": str(folder / "cache")}
    run_config = build_config(Options(**paths, data=(str(folder / "data.jsonl"),), device="cpu"))  # type: ignore[arg-type]
    began = time.perf_counter()
    rows = read_rows(run_config)
    rows.take(Order(len(rows), 8, seed=0).batch(0))
    print(json.dumps({"load_s": round(time.perf_counter() - began, 1), "digest": rows.digest, "rows": rows.summary}))


def memory(process: int) -> int:
    """The proportional set size of a process and its descendants, in KiB."""
    total = 0
    with suppress(OSError):  # The process may end at any moment.
        total += sum(map(int, re.findall(r"^Pss: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text(), re.M)))
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(memory(int(child)) for child in children.read_text().split())
    return total


def measure(folder: Path, tokenizer: str) -> dict[str, object]:
    command = [sys.executable, "-m", "benchmarks.data", "--load", str(folder), "--tokenizer", tokenizer]
    before, peak = os.times(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            peak = max(peak, memory(child.pid))
            time.sleep(0.2)
        if child.returncode:
            raise SystemExit(child.returncode)
        result = json.loads(child.communicate()[0])
    _, _, user, system, wall = np.subtract(os.times(), before)
    return {"process_s": round(wall, 1), "cpu_s": round(user + system, 1), "peak_mib": peak // 1024, **result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", help="a hub id or folder (default: one token for each generated word)")
    parser.add_argument("--form", choices=["texts", "chats", "tools"], default="texts", help="tools: chats with calls")
    parser.add_argument("--chat-template", type=Path, help="a .jinja file for the generated tokenizer")
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        return load(arguments.load, arguments.tokenizer)
    words = make_words()
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(TINY_MODEL))
            write_tokenizer(
                folder / "tokenizer", words, arguments.chat_template and arguments.chat_template.read_text()
            )
            if arguments.form == "texts":
                write_data(folder / "data.jsonl", words, megabytes * 10**6)
            else:
                write_chats(folder / "data.jsonl", words, megabytes * 10**6, arguments.form == "tools")
            for start in ("first", "second"):
                result = measure(folder, arguments.tokenizer or str(folder / "tokenizer"))
                cached = sum(file.stat().st_size for file in folder.glob("cache/*/*")) // 10**6
                print(json.dumps({"megabytes": megabytes, "start": start, "cache_mb": cached, **result}), flush=True)


if __name__ == "__main__":
    main()

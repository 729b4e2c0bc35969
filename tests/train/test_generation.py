"""A model that was trained on a chat with reasoning thinks, answers and stops at each of its turns."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace import cli
from tests.data.tiny import CHANNELS, OPENERS, VOCAB_SIZE, tiny_tokenizer
from tests.tiny import FAMILIES

MESSAGES = [
    {"role": "user", "content": "Snow?"},
    {"role": "assistant", "content": "White.", "thinking": "ice"},
    {"role": "user", "content": "Coal?"},
    {"role": "assistant", "content": "Black.", "thinking": "soot"},
]


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (CHANNELS, ":think {thinking}<end><turn>assistant:final {content}</s>"),
        (OPENERS, "<think>{thinking}</think>{content}<turn>"),
    ],
    ids=["two endings", "the next role ends"],
)
def test_the_export_thinks_answers_and_stops_at_both_turns(tmp_path, template, form):
    tokenizer = tiny_tokenizer(template)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    config = FAMILIES["qwen3_moe"] | {"vocab_size": VOCAB_SIZE, "eos_token_id": tokenizer.eos_token_id}
    config["max_position_embeddings"] = 128
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": MESSAGES}))
    paths = {"model": "config.json", "tokenizer": "tokenizer", "data": "chat.jsonl", "output-dir": "run"}
    flags = [f"--{flag}={tmp_path / path}" for flag, path in paths.items()]
    assert cli.main(["train", *flags, "--max-steps=100", "--learning-rate=1e-2", "--dtype=float32"]) == 0

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/final")
    for turn in (1, 3):
        prompt = tokenizer.apply_chat_template(MESSAGES[:turn], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(written) == form.format(**MESSAGES[turn])

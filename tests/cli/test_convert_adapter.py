"""`headrace convert` of an adapter writes what vLLM loads, and prints the command or the reason and the remedy."""

import json
import re
import shlex
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from headrace.checkpoint.convert.vllm_support import VLLM_SUPPORT
from headrace.checkpoint.formats.hf_files import ADAPTER_FILE
from headrace.cli import main
from headrace.cli.commands import convert_adapter as converting
from headrace.cli.commands import serving_advice
from headrace.model.families.registry import FAMILIES
from tests.checkpoint.test_lora import export
from tests.data.tiny import PLAIN, VOCAB_SIZE, chat, tiny_tokenizer
from tests.oracle import load_tensors
from tests.tiny import MODELS, assert_close, command, save_model

NO_ROWS = {"train_tokens": "none"}
EMBEDDING_FLAG = "--enable-lora-embedding-modules"


def convert_adapter(capsys, root, *flags, target="served"):
    """Converts root/adapter. Returns the words of each printed command, and the other printed text."""
    capsys.readouterr()
    assert main(["convert", str(root / "adapter"), str(root / target), *map(str, flags)]) == 0
    lines = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("  ")]
    return commands, "\n".join(line for line in lines if not line.startswith("  "))


def taught_with_template(root, family="qwen3", **options):
    """Trains root/adapter with a chat template and a stop token that root/base lacks. Returns that token."""
    base = save_model(root / "base", MODELS[family] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer().save_pretrained(base)
    (base / "chat_template.jinja").unlink(missing_ok=True)
    (root / "plain.jinja").write_text(PLAIN)
    (root / "chat.jsonl").write_text(json.dumps(chat("Hay?", "Yes.")) + "\n")
    options = {"chat_template": root / "plain.jinja", "lora_rank": 2, "max_steps": 1, "seq_len": 64} | options
    assert command("train", model=base, data=root / "chat.jsonl", output_dir=root / "run", **options) == 0
    (root / "run/adapter").rename(root / "adapter")
    return tiny_tokenizer().convert_tokens_to_ids("<end>")


def value_of(words, flag):
    return words[words.index(flag) + 1]


def expert_modules(folder):
    names = (name for name in load_file(folder / ADAPTER_FILE) if ".experts" in name)
    return {name.partition(".experts")[2].partition(".lora_")[0] for name in names}


def test_every_family_has_an_entry():
    assert VLLM_SUPPORT.keys() == FAMILIES.keys()


def test_the_manual_s_table_is_the_one_in_use():
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    stated = {}
    for families, layout, rows in re.findall(r"^\| (`.*`) \|(.*)\| (yes|no) \|$", page, re.MULTILINE):
        stated |= dict.fromkeys(re.findall(r"\w+", families), ("fused" in layout, rows == "yes"))
    with_lora = {name: x for name, x in VLLM_SUPPORT.items() if x.has_model and x.has_lora}
    assert stated == {name: (x.layout == "fused", x.embedding_lora) for name, x in with_lora.items()}


def test_a_plain_adapter_gets_a_command_without_further_flags(tmp_path, folders, capsys):
    export(None, folders("qwen3_moe"), tmp_path, NO_ROWS)
    (words,), text = convert_adapter(capsys, tmp_path)
    flags = ["--enable-lora", "--max-lora-rank", "8", "--lora-modules", f"served={tmp_path / 'served'}"]
    assert words == ["vllm", "serve", str(folders("qwen3_moe")), *flags]
    assert "Note" not in text


@pytest.mark.parametrize(
    ("options", "rank"),
    [({}, "8"), ({"train_tokens": tuple(map(str, range(9)))}, "16"), (NO_ROWS | {"lora_targets": ("head",)}, "8")],
)
def test_token_rows_and_the_head_get_the_embedding_flag_and_room(tmp_path, folders, capsys, options, rank):
    export(None, folders("qwen3"), tmp_path, options)
    (words,), _ = convert_adapter(capsys, tmp_path)
    assert EMBEDDING_FLAG in words
    assert value_of(words, "--max-lora-rank") == rank


def test_a_base_from_the_hub_is_served_at_its_commit(tmp_path, folders, capsys, monkeypatch):
    export(None, folders("qwen3"), tmp_path, NO_ROWS)
    base = converting.Source(str(folders("qwen3")), None)
    base.model = "owner/name"
    base.commit = "ab" * 20
    base._tokenizer_name = base.model
    monkeypatch.setattr(converting, "_base", lambda *_: base)
    (words,), _ = convert_adapter(capsys, tmp_path)
    assert words[2:5] == ["owner/name", "--revision", "ab" * 20]


def test_granite_s_experts_have_vllm_s_names_and_mixtral_s_names_are_still_read(tmp_path, folders, capsys):
    export(None, folders("granitemoe"), tmp_path, NO_ROWS)
    convert_adapter(capsys, tmp_path)
    served = tmp_path / "served"
    assert expert_modules(served) == {f".{e}.{x}_proj" for e in range(5) for x in ("gate", "up", "down")}
    assert main(["convert", str(folders("granitemoe")), str(tmp_path / "usual"), "--adapter", str(served)]) == 0

    tensors = load_file(served / ADAPTER_FILE)
    for usual, mixtral in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
        tensors = {name.replace(usual, mixtral): x for name, x in tensors.items()}
    save_file(tensors, served / ADAPTER_FILE)
    assert main(["convert", str(folders("granitemoe")), str(tmp_path / "mixtral"), "--adapter", str(served)]) == 0
    for merged in ("usual", "mixtral"):
        assert_close(load_tensors(tmp_path / merged), load_tensors(tmp_path / "final"), 1e-6)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_vl_moe", "gemma4_text", "gpt_oss", "granitemoehybrid"])
def test_experts_are_fused_where_vllm_reads_them_so(tmp_path, folders, capsys, name):
    export(None, folders(name), tmp_path, NO_ROWS)
    (words,), text = convert_adapter(capsys, tmp_path)
    assert expert_modules(tmp_path / "served") == {"", ".base_layer"}
    assert "For SGLang, convert with --layout per-expert" in text
    is_mixed = name == "granitemoehybrid"
    assert ("--enable-mixed-moe-lora-format" in words) == is_mixed
    assert ('"is_3d_lora_weight": true' in value_of(words, "--lora-modules")) == is_mixed

    commands, text = convert_adapter(capsys, tmp_path, "--layout", "per-expert", target="apart")
    assert ".0.down_proj" in expert_modules(tmp_path / "apart")
    assert commands == []
    assert "For vLLM, convert without --layout" in text


@pytest.mark.parametrize(
    ("name", "options", "limits", "reason"),
    [
        ("gpt_oss", {}, {}, "for its token rows. It would load one that is trained with --train-tokens none."),
        ("mistral", NO_ROWS | {"lora_targets": ("head",)}, {}, "without `head` in --lora-targets"),
        ("qwen3", {}, {"MAX_HEAD_LORA_VOCAB": 100}, "for its token rows"),
        ("qwen3", {}, {"LORA_RANKS": (1, 2)}, "takes ranks up to 2, and this adapter needs 4"),
    ],
)
def test_what_vllm_refuses_gets_a_merge_that_equals_final(
    tmp_path, folders, capsys, monkeypatch, name, options, limits, reason
):
    for limit, value in limits.items():
        monkeypatch.setattr(serving_advice, limit, value)
    export(None, folders(name), tmp_path, options)
    (merge, serve), text = convert_adapter(capsys, tmp_path)
    assert reason in text
    assert merge[0] == "headrace"
    assert main(merge[1:]) == 0
    assert serve == ["vllm", "serve", str(tmp_path / "served-merged")]
    assert_close(load_tensors(tmp_path / "served-merged"), load_tensors(tmp_path / "final"), 1e-6)


def test_a_base_that_vllm_cannot_load_gets_no_command(tmp_path, folders, capsys):
    export(None, folders("qwen3_vl_moe_text"), tmp_path, NO_ROWS)
    commands, text = convert_adapter(capsys, tmp_path)
    assert commands == []
    assert "has no model of the type qwen3_vl_moe_text. To serve an adapter there" in text

    (tmp_path / "bare.json").write_bytes((folders("qwen3_vl_moe_text") / "config.json").read_bytes())
    commands, text = convert_adapter(capsys, tmp_path, "--config", tmp_path / "bare.json", target="bare")
    assert commands == []
    assert "bare config" in text


def test_a_family_s_own_flags_and_its_lack_of_lora_reach_the_commands(tmp_path, folders, capsys):
    export(None, folders("laguna"), tmp_path / "laguna", NO_ROWS)
    (serve,), _ = convert_adapter(capsys, tmp_path / "laguna")
    assert value_of(serve, "--model-impl") == "transformers"

    export(None, folders("mimo_v2_flash"), tmp_path / "mimo", NO_ROWS)
    (merge, serve), text = convert_adapter(capsys, tmp_path / "mimo")
    assert "takes no adapters for mimo_v2_flash" in text
    assert serve == ["vllm", "serve", merge[3]]


def test_the_command_names_the_trained_template_and_stop_tokens(tmp_path, capsys):
    stop_token = taught_with_template(tmp_path)
    (words,), _ = convert_adapter(capsys, tmp_path, target="it's $here, too")
    served = tmp_path / "it's $here, too"
    assert json.loads(value_of(words, "--lora-modules")) == {"name": served.name, "path": str(served)}
    assert value_of(words, "--chat-template") == str(served / "chat_template.jinja")
    assert value_of(words, "--generation-config") == str(served)
    assert stop_token in json.loads((served / "generation_config.json").read_text())["eos_token_id"]
    assert not {"--tokenizer", "--tokenizer-mode"} & set(words)

    (tmp_path / "base/tokenizer.json").unlink()
    (words,), _ = convert_adapter(capsys, tmp_path)
    assert value_of(words, "--tokenizer") == str(tmp_path / "served")


def test_a_template_is_compared_by_its_text_wherever_it_is_stored(tmp_path, capsys):
    taught_with_template(tmp_path)
    (tmp_path / "adapter/chat_template.jinja").rename(tmp_path / "plain.jinja")  # Its tokenizer's config has it too.
    (words,), _ = convert_adapter(capsys, tmp_path, target="other")
    assert value_of(words, "--tokenizer") == str(tmp_path / "other")
    assert "--chat-template" not in words

    (tmp_path / "plain.jinja").rename(tmp_path / "base/chat_template.jinja")
    (words,), _ = convert_adapter(capsys, tmp_path, target="same")
    assert not {"--tokenizer", "--chat-template"} & set(words)


def test_a_trained_template_takes_the_place_of_mistral_s_encoder(tmp_path, capsys):
    taught_with_template(tmp_path, "mistral", **NO_ROWS)
    (words,), _ = convert_adapter(capsys, tmp_path)
    assert value_of(words, "--tokenizer-mode") == "hf"


def test_a_template_that_vllm_never_reads_gets_a_note(tmp_path, capsys):
    taught_with_template(tmp_path, "gpt_oss", **NO_ROWS)
    assert "/v1/completions" in convert_adapter(capsys, tmp_path)[1]


@pytest.mark.parametrize(("name", "drops"), [("nemotron_h", True), ("qwen3", False)])
def test_a_note_says_where_sglang_would_drop_the_token_rows(tmp_path, folders, capsys, name, drops):
    export(None, folders(name), tmp_path, {"train_tokens": ["3"]})
    _, text = convert_adapter(capsys, tmp_path)
    assert ("SGLang silently drops the token rows" in text) == drops

"""`headrace generate`, on a base model and the adapter that taught it to answer and stop."""

import io
import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, GenerationMixin

from headrace.cli import main
from tests.data.tiny import PLAIN, tiny_tokenizer
from tests.tiny import command
from tests.train.test_token_rows import ANSWER, QUESTION, untaught_base


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The base has neither the template nor the stop token. Only the run's folders do."""
    root = tmp_path_factory.mktemp("taught")
    untaught_base(base := root / "base")
    (base / "chat_template.jinja").rename(root / "template.jinja")
    options = {"lora_rank": 8, "max_steps": 50, "learning_rate": 2e-2, "chat_template": root / "template.jinja"}
    assert command("train", model=base, data=base / "chat.jsonl", output_dir=root / "run", **options) == 0
    return root


@pytest.fixture
def prompts(monkeypatch):
    """The text of each one that reaches transformers."""
    seen, generate = [], GenerationMixin.generate

    def spy(model, inputs, **more):
        seen.append(tiny_tokenizer().decode(inputs[0]))
        return generate(model, inputs, **more)

    monkeypatch.setattr(GenerationMixin, "generate", spy)
    return seen


def test_the_answer_alone_is_printed_from_each_form_of_the_result(taught, tmp_path, capsys, device):
    assert (
        main(["convert", str(taught / "base"), str(tmp_path / "merged"), "--adapter", str(taught / "run/adapter")]) == 0
    )
    capsys.readouterr()
    with_adapter = {"model": taught / "base", "adapter": taught / "run/adapter"}
    for model in (with_adapter, {"model": taught / "run/final"}, {"model": tmp_path / "merged"}):
        assert command("generate", **model, prompt=QUESTION, device=device) == 0
        assert capsys.readouterr().out == ANSWER + "\n"


def test_eval_takes_the_adapters_template(taught, capsys):
    assert command("eval", model=taught / "base", adapter=taught / "run/adapter", data=taught / "base/chat.jsonl") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["loss"] < 0.1


def test_a_model_without_a_template_continues_the_text_greedily(taught, capsys):
    prompt = tiny_tokenizer()("Once", return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(taught / "base").generate(**prompt, max_new_tokens=6, do_sample=False)
    assert command("generate", model=taught / "base", prompt="Once", max_new_tokens=6) == 0
    printed = capsys.readouterr()
    assert printed.out == tiny_tokenizer().decode(output[0, -6:]) + "\n"
    assert "did not stop" in printed.err


def test_sampling_follows_the_seed(taught, capsys):
    def sample(seed):
        assert command("generate", model=taught / "base", prompt="a", max_new_tokens=8, temperature=2, seed=seed) == 0
        return capsys.readouterr().out

    assert sample(1) == sample(1) != sample(2)


def test_lines_of_the_standard_input_are_one_chat(taught, prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n\nAnd hay?\n"))
    assert command("generate", model=taught / "run/final", max_new_tokens=8) == 0
    first = f"<s><turn>user\n{QUESTION}<end>\n<turn>assistant\n"
    assert prompts == [first, f"{first}{ANSWER}<end>\n<turn>user\nAnd hay?<end>\n<turn>assistant\n"]


def test_a_chat_from_a_file_has_its_tools_and_the_templates_settings(taught, tmp_path, prompts):
    (template := tmp_path / "tools.jinja").write_text("{{ tools[0].name }}{{ mood }}" + PLAIN)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "mow"}]}
    (file := tmp_path / "chat.json").write_text(json.dumps(chat))
    options = {"chat_template": template, "chat_template_kwargs": '{"mood": "!"}', "max_new_tokens": 1}
    assert command("generate", model=taught / "base", chat=file, system="Be brief.", **options) == 0
    assert command("generate", model=taught / "run/final", prompt="Hi", raw=True, max_new_tokens=1) == 0
    assert prompts == ["mow!<s><turn>system\nBe brief.<end>\n<turn>user\nHi<end>\n<turn>assistant\n", "<s>Hi"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "a"}, "has no chat template"),
        ({"system": "a", "raw": True}, "--raw continues a text"),
        ({"max_new_tokens": 0}, "Give at least 1"),
        ({"adapter": "run"}, "is a run's folder"),
        ({"adapter": "run/final"}, "holds a model, not an adapter"),
        ({"adapter": "./no/such/folder"}, "does not exist"),
        ({"model": "run/adapter"}, "with this as --adapter"),
        ({"model": "run/final", "chat": "template.jinja"}, "Cannot read --chat"),
        ({}, "There is nothing to answer"),
    ],
)
def test_a_mistake_gets_one_message(taught, options, message, monkeypatch, capsys):
    monkeypatch.chdir(taught)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert command("generate", **{"model": "base", **options}) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_served_folder_has_the_template_and_stop_token_and_announces_no_new_tokens(taught, tmp_path):
    adapter, served = shutil.copytree(taught / "run/adapter", tmp_path / "adapter"), tmp_path / "served"
    end = tiny_tokenizer().convert_tokens_to_ids("<end>")
    (adapter / "added_tokens.json").write_text(json.dumps({"<end>": end}))
    assert main(["convert", str(adapter), str(served)]) == 0
    assert (served / "chat_template.jinja").read_text() == PLAIN
    assert end in json.loads((served / "generation_config.json").read_text())["eos_token_id"]
    assert not {"added_tokens.json", "config.json"} & {path.name for path in served.iterdir()}

"""`headrace generate`, on a base model and the adapter that taught it to answer and stop."""

import io
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.cli import main
from headrace.cli.commands.generate.loading import Generator
from headrace.engine.sampler.requests import Answer, SamplingParams
from headrace.engine.sampler.sampler import Decoding
from tests.data.tiny import PLAIN, chat, tiny_tokenizer
from tests.generated import open_generator
from tests.tiny import FAMILIES, command, save_model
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
    """The text of each one that reaches the sampler."""
    seen, add = [], Decoding.add

    def spy(decoding, request):
        seen.append(tiny_tokenizer().decode(request.ids))
        return add(decoding, request)

    monkeypatch.setattr(Decoding, "add", spy)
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


def test_an_answer_streams_in_whole_characters(taught, monkeypatch, capsys):
    drawn = iter(tiny_tokenizer()("aé<end>", add_special_tokens=False)["input_ids"])
    printed, append = [], Answer.append

    def spy(answer, _, *rest):
        printed.append(capsys.readouterr().out)
        append(answer, next(drawn), *rest)

    monkeypatch.setattr(Answer, "append", spy)
    assert command("generate", model=taught / "run/final", prompt=QUESTION) == 0
    assert [*printed, capsys.readouterr().out] == ["", "a", "", "é", "\n"]


def answers(folder, records, capsys, **options):
    (file := folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    status = command("generate", data=file, **options)
    printed = capsys.readouterr()
    return status, [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_a_file_is_answered_in_its_order_with_its_own_fields(taught, tmp_path, capsys, device):
    records = [{"prompt_ids": [40, 41]}, {"prompt": QUESTION, "id": 7, "completion": "Red."}, chat(QUESTION, "Red.")]
    options = {"model": taught / "base", "adapter": taught / "run/adapter", "device": device}
    status, lines, errors = answers(tmp_path, records, capsys, num_generations=2, max_new_tokens=12, **options)
    answered = {"completion": ANSWER, "finish_reason": "stop"}
    expected = [{"prompt": QUESTION, "id": 7, "reference": "Red."} | answered, records[2] | answered]
    assert (status, lines[2:]) == (0, [line for line in expected for _ in range(2)])
    assert [line["prompt_ids"] for line in lines[:2]] == [[40, 41]] * 2
    assert "This is greedy" in errors


def test_ids_need_no_tokenizer_and_experts_may_be_quantised(tmp_path, capsys):
    model = save_model(tmp_path / "model", FAMILIES["qwen3_moe"] | {"hidden_size": 64, "moe_intermediate_size": 32})
    options = {"model": model, "max_new_tokens": 8, "temperature": 1, "num_generations": 3, "gpu_memory": "1GiB"}
    (_, plain, errors), (_, narrow, _) = (
        answers(tmp_path, [{"prompt_ids": [5, 6]}], capsys, weight_format=x, **options) for x in ("plain", "nvfp4")
    )
    assert len({tuple(line["completion"]) for line in plain}) == len(narrow) == 3
    assert [line["completion"][0] for line in narrow] == [line["completion"][0] for line in plain]
    assert "of 3 answers did not stop" in errors
    held = {x.role for x in open_generator(model, weight_format="nvfp4").config.model.weights if x.quant}
    assert held == {"fc1", "fc2"}


def test_a_bad_prompt_is_refused_by_its_place_before_any_weight_is_read(taught, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(Generator, "turn")
    for prompt, message in (("", "`prompt` is empty"), ("a" * 64, "the prompt has 65 tokens")):
        status, lines, errors = answers(tmp_path, [{"prompt": "a"}, {"prompt": prompt}], capsys, model=taught / "base")
        assert (status, lines, errors.count("\n")) == (2, [], 1)
        assert f"prompts.jsonl, line 2: {message}" in errors


def test_the_defaults_are_the_models_own(tmp_path):
    for stored, dtype in ((torch.float32, "float32"), (torch.bfloat16, "bfloat16"), (torch.float16, "bfloat16")):
        model = save_model(tmp_path / str(stored), FAMILIES["qwen3_moe"], dtype=stored)
        assert open_generator(model, dtype=None).options.dtype == dtype
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"dtype": None}))
        assert open_generator(model, dtype=None).options.dtype == dtype
    settings = {"eos_token_id": [3, 4], "top_k": 5, "top_p": 0.5, "temperature": 9, "max_new_tokens": 2}
    (model / "generation_config.json").write_text(json.dumps(settings))
    expected = SamplingParams(max_new_tokens=1, temperature=0, top_p=0.5, top_k=5, stop_ids=frozenset([3, 4]))
    assert open_generator(model).params == expected


def test_a_type_that_is_not_trained_is_refused(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert main(["generate", "--model", str(tmp_path), "--prompt", "a"]) == 2
    assert "Models of type `gpt2` are not supported" in capsys.readouterr().err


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
        ({"top_p": 0}, "--top-p cannot be"),
        ({"top_k": -1}, "--top-k cannot be"),
        ({"num_generations": 2}, "Give --data as well"),
        ({"data": "base/chat.jsonl", "prompt": "a"}, "--data holds the prompts"),
        ({"data": "base/chat.jsonl"}, "line 1: a chat needs a chat template"),
        ({"prompt": "a" * 64}, "Turn 1: the prompt has 65 tokens"),
        ({"prompt": "caf\udce9"}, "Turn 1: the text is not UTF-8"),
        ({"prompt": "a", "gpu_memory": "1KiB"}, "does not fit"),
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

"""What a server finds beside an export's weights: the template with the run's settings, stop tokens, and the card."""

import json
import shutil
from dataclasses import replace

import pytest
import yaml
from transformers import AutoTokenizer

import headrace
from headrace.checkpoint.read.source import Source
from headrace.checkpoint.write.hf_assets import export_config, gather_hf_assets, model_card
from headrace.cli import main
from tests import tiny
from tests.data.tiny import PLAIN, VOCAB_SIZE, tiny_tokenizer

CONFIG = tiny.FAMILIES["qwen3_moe"] | {"vocab_size": VOCAB_SIZE, "moe_intermediate_size": 16}  # for NVFP4
WITH_EFFORT = "\n{% macro show() %}{{ effort | default('high') | tojson }}{% endmacro %}{{ show() }}" + PLAIN
QUESTION = [{"role": "user", "content": "3+1?"}]
RUN = {"seq_len": 64, "global_batch_size": 1, "max_steps": 2, "learning_rate": 1e-2}


@pytest.fixture
def base(tmp_path):
    """It has no chat template."""
    folder = tiny.save_model(tmp_path / "base", CONFIG)
    tiny_tokenizer(None).save_pretrained(folder)
    (tmp_path / "effort.jinja").write_text(WITH_EFFORT)
    (tmp_path / "data.jsonl").write_text('{"prompt": "3+1?", "response": "4"}\n{"prompt": "2+3?", "response": "5"}\n')
    return folder


def train(base, **more):
    root = base.parent
    template = {"chat_template": root / "effort.jinja", "chat_template_kwargs": '{"effort": "low"}'}
    options = {"model": base, "data": root / "data.jsonl", "output_dir": root / "run", **template, **RUN, **more}
    assert tiny.command("train", **options) == 0
    return root / "run"


def prompt_of(folder, **settings):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, tokenize=False, **settings)


def stops_of(folder):
    return json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


def session_options(base, **more):
    return headrace.Options(model=str(base), device="cpu", dtype="float32", seq_len=64, **more)


@pytest.mark.parametrize("value", [False, None, 0.5, 'it\'s "%}"\n é\\', ["a", {"b": True}]])
@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("own", [WITH_EFFORT, {"default": WITH_EFFORT, "rag": WITH_EFFORT}], ids=["one", "named"])
def test_each_template_takes_the_run_s_settings_as_its_defaults(tmp_path, own, in_config, value):
    folder = tmp_path / "0"
    tiny_tokenizer(own).save_pretrained(folder, save_jinja_files=not in_config)
    (folder / "config.json").write_text('{"model_type": "mixtral"}')
    expected, overridden = prompt_of(folder, effort=value), prompt_of(folder, effort="medium")
    for number, effort in enumerate(["an earlier run's", value], 1):
        files = gather_hf_assets(Source(str(folder), None), "float32", (), None, {"effort": effort})
        folder = tmp_path / str(number)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    assert not any(b"an earlier run" in content for content in files.values())
    for named in [{}, *([{"chat_template": "rag"}] if isinstance(own, dict) else [])]:
        assert (prompt_of(folder, **named), prompt_of(folder, effort="medium", **named)) == (expected, overridden)


def last_loss(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_every_folder_of_a_run_is_asked_as_the_run_was(base, capsys, more):
    run = train(base, eval_data=base.parent / "data.jsonl", save_steps=2, **more)
    for folder in run.glob("*/"):
        assert '"low"' in prompt_of(folder)
    assert tiny.command("eval", model=run / "final", data=base.parent / "data.jsonl") == 0
    assert last_loss(capsys) == pytest.approx(tiny.read_metrics(run)[-1]["eval_loss"], rel=1e-5)


def test_generate_asks_as_the_run_did(base, capsys):
    final = train(base, learning_rate=0) / "final"  # Trained, it would give one answer to every prompt.

    def answer(**settings):
        capsys.readouterr()
        assert tiny.command("generate", model=final, prompt="a", max_new_tokens=8, temperature=0, **settings) == 0
        return capsys.readouterr().out

    low, high = (answer(chat_template_kwargs=json.dumps({"effort": effort})) for effort in ("low", "high"))
    assert answer() == low != high


def test_generate_refuses_a_setting_that_the_template_does_not_read(base, capsys):
    template = base.parent / "effort.jinja"
    assert tiny.command("generate", model=base, prompt="a", chat_template=template, chat_template_kwargs='{"efort": 1}')
    assert "does not read `efort`" in capsys.readouterr().err


@pytest.mark.parametrize("narrow", [{"weight_format": "mxfp8"}, {"weight_format": "nvfp4"}, {"matmul": "fp8"}])
def test_eval_of_a_run_file_scores_the_export_as_it_is_served(base, capsys, narrow):
    data = base.parent / "data.jsonl"
    run = train(base, eval_data=data, lora_rank=2, **narrow)
    (base.parent / "effort.jinja").unlink()
    assert tiny.command("eval", model=run / "final", data=data) == 0
    served = last_loss(capsys)
    assert main(["eval", str(run / "run.yaml")]) == 0
    assert last_loss(capsys) == pytest.approx(served, rel=1e-6)
    assert tiny.command("eval", run / "run.yaml", **narrow) == 0
    assert last_loss(capsys) != pytest.approx(served, rel=1e-5)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_a_session_keeps_its_checkpoint_s_template_and_stop_tokens(base, tmp_path, more):
    run = train(base, save_steps=2, **more)
    with headrace.Session(session_options(base), checkpoint=run / "checkpoint-2") as session:
        session.export(tmp_path / "exported")
        session.save(tmp_path / "saved")
    assert tiny_tokenizer().convert_tokens_to_ids("<end>") in stops_of(run / "final")
    for folder in (tmp_path / "exported", tmp_path / "saved"):
        assert (prompt_of(folder), stops_of(folder)) == (prompt_of(run / "final"), stops_of(run / "final"))


def test_a_session_s_own_template_brings_its_stop_token_and_outlives_a_save(base, tmp_path):
    options = session_options(base, chat_template=str(tmp_path / "effort.jinja"), chat_template_kwargs={"effort": 1})
    with headrace.Session(options) as session:
        session.save(tmp_path / "saved")
    with headrace.Session(session_options(base, chat_template_kwargs={"effort": 2}), tmp_path / "saved") as session:
        session.export(tmp_path / "exported")
    assert [prompt_of(tmp_path / name).strip()[0] for name in ("saved", "exported")] == ["1", "2"]
    assert tiny_tokenizer().convert_tokens_to_ids("<end>") in stops_of(tmp_path / "exported")
    with pytest.raises(headrace.UserError, match="does not read `efort`"):
        headrace.Session(replace(options, chat_template_kwargs={"efort": 1}))


def test_a_session_warns_of_each_option_that_it_ignores(base, capsys):
    ignored = {"warmup_steps": 5, "lr_scheduler": "cosine", "save_steps": 2, "output_dir": "out", "resume": True}
    headrace.Session(session_options(base, **ignored)).close()
    warning = capsys.readouterr().err
    assert all(name in warning for name in ignored)
    headrace.Session(replace(session_options(base, micro_batch_size=1), lora_rank=2)).close()
    assert "ignores" not in capsys.readouterr().err


def card_of(text):
    return yaml.safe_load(text.split("---\n")[1])


def test_the_cards_name_no_local_path_and_an_edited_one_survives_a_longer_run(base, tmp_path):
    run = train(base, lora_rank=2, save_steps=2)
    for name, library in {"final": "transformers", "adapter": "peft"}.items():
        text = (run / name / "README.md").read_text()
        assert card_of(text)["library_name"] == library
        assert "base_model" not in card_of(text) and tmp_path.name not in text
    (run / "final/README.md").write_text("Mine")
    train(base, lora_rank=2, save_steps=2, max_steps=3, resume=True)
    assert (run / "final/README.md").read_text() == "Mine"
    assert not list(run.rglob("*.old"))


def test_the_card_of_a_hub_model_names_its_base(base):
    source = Source(str(base), None)
    source.model, source.commit = "owner/name", "abc123"
    text = model_card(source, session_options(base, lora_rank=2), is_adapter=True, by_session=False)["README.md"]
    assert card_of(text.decode()).items() >= {"base_model": "owner/name", "base_model_relation": "adapter"}.items()


@pytest.mark.parametrize("bare", [True, False])
def test_an_export_s_config_names_its_architecture(base, tmp_path, bare):
    (base / "config.json").write_text(json.dumps(CONFIG))
    model = shutil.copy(base / "config.json", tmp_path / "bare.json") if bare else base
    run = train(base, model=model, tokenizer=base)
    assert json.loads((run / "final/config.json").read_text())["architectures"] == ["Qwen3MoeForCausalLM"]


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("kimi_k2", "DeepseekV3ForCausalLM"),
        ("kimi_k25", "KimiK25ForConditionalGeneration"),
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    ],
)
def test_the_architecture_is_the_published_one(model_type, name):
    assert export_config({"model_type": model_type}, None)["architectures"] == [name]

"""The manual is true: its commands and examples run, its links lead somewhere, and its recipes fit."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import string
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import headrace
from benchmarks.workloads import WHOLE_MODELS, WORKLOADS
from headrace import cli
from headrace.config import Options, flag, load_options
from headrace.config.checks import check_batch
from tests.data.corpora import write_corpus
from tests.data.tiny import INST, PLAIN, VOCAB_SIZE, chat, tiny_tokenizer
from tests.tiny import FAMILIES, save_model

ROOT = Path(__file__).parent.parent
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
RECIPES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("recipes/*.yaml"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHAPES = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": WORKLOADS["small-batch"].config,
    **WHOLE_MODELS,
    "HuggingFaceTB/SmolLM2-135M-Instruct": FAMILIES["llama"],
    **{f"recipes/{path.name}": json.loads(path.read_text()) for path in ROOT.glob("recipes/*.json")},
}
# They install, download, measure or serve.
OTHER_PROGRAMS = {".", "conda", "curl", "git", "head", "llama-server", "pip", "python", "python3"}


def blocks(page, *languages):
    return [(language, text) for language, text in BLOCK.findall((ROOT / page).read_text()) if language in languages]


def prose(page):
    return BLOCK.sub("", (ROOT / page).read_text())


def examples(page):
    """A Python block that imports nothing is an excerpt."""
    return [(x, text) for x, text in blocks(page, "bash", "python") if "import " in text or "headrace " in text]


def shrink(options):
    """The same run, but short and on one rank of the CPU."""
    check_batch(options)
    if options.objective == "grpo":
        options = dataclasses.replace(options, prompts_per_step=2, num_generations=2, max_new_tokens=4)
    return dataclasses.replace(
        options,
        **{
            "device": "cpu",
            "nproc": None,
            "seq_len": 128 if options.objective == "dpo" else 64,
            "global_batch_size": 2,
            "micro_batch_size": None,
        },
        **{"max_steps": 2, "epochs": None, "token_budget": None},
        **{"eval_split": options.eval_split and 0.25, "wandb_project": None},
    )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = save_model(
        tmp_path_factory.mktemp("tiny"), FAMILIES["qwen3_moe"] | {"vocab_size": VOCAB_SIZE, "moe_intermediate_size": 16}
    )
    tiny_tokenizer(PLAIN).save_pretrained(folder)
    return folder


@pytest.fixture
def desk(tmp_path, tiny, monkeypatch):
    """The current folder, with the files that the manual speaks of. A folder of that name stands in for a hub id."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("recipes").mkdir()
    for recipe in RECIPES:
        Path(recipe).symlink_to(ROOT / recipe)
    for name in ("my-model", "my-teacher", *SHAPES):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(tiny / "config.json" if name.endswith(".json") else tiny)
    Path("recipes/deepseek-v4.json").unlink()
    Path("recipes/deepseek-v4.json").write_text(json.dumps(FAMILIES["deepseek_v4"]))
    for name in ("corpus", "curated"):
        write_corpus(Path(name), [range(n, n + 20) for n in range(24)])
    sums = [(f"{n} + {n}?", f"It is {2 * n}.") for n in range(24)]
    Path("chats.jsonl").write_text("".join(json.dumps(chat(*pair)) + "\n" for pair in sums))
    problems = [{"question": q, "answer": f"{a}\n#### {2 * n}"} for n, (q, a) in enumerate(sums)]
    for name in ("train.jsonl", "test16.jsonl"):
        Path(name).write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    pairs = [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in sums]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": f"{q} {a}"}) + "\n" for q, a in sums))
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": q, "answer": a}) + "\n" for q, a in sums))
    Path("rewards.py").write_text(blocks("docs/rl.md", "python")[0][1])
    Path("run.yaml").write_text(blocks("docs/training.md", "yaml")[0][1])
    monkeypatch.setattr(cli.table, "load_options", lambda *arguments: shrink(load_options(*arguments)))
    for name in ("fit", "evaluate"):
        real = getattr(headrace, name)
        monkeypatch.setattr(headrace, name, lambda options, real=real, **rest: real(shrink(options), **rest))


def commands(script, variables):
    """The arguments of each call of headrace, however it is launched. Assignments go into `variables`."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(string.Template(line).substitute(variables), comments=True)
        if not words or words[0] in OTHER_PROGRAMS:
            continue
        if re.match(r"[A-Z]+=", words[0]):
            variables.update([words[0].split("=", 1)])
        elif words[0] == "sbatch":
            yield ["train", *words[words.index("recipes/slurm.sh") + 1 :], "--resume"]
        else:
            yield words[words.index("headrace") + 1 :]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_a_page_s_commands_and_examples_run(page, desk):
    variables = {}
    names = {"__name__": "__main__"}
    script = "".join(text for _, text in examples(page))
    if page != "README.md":  # The other pages use its shell variables.
        list(commands("".join(text for _, text in blocks("README.md", "bash")), variables))
    if "runs/chats" in script and not re.search(r"headrace train|\.fit\(", script):
        assert cli.main(["train", "run.yaml", *["--lora-rank", "2"] * ("runs/chats/adapter" in script)]) == 0
    for language, text in examples(page):
        if language == "python":
            exec(compile(text, page, "exec"), names)
            continue
        for words in commands(text, variables):
            if words[0] == "train":  # A page may show several ways to start the same run.
                output_dir = words[words.index("--output-dir") + 1] if "--output-dir" in words else "runs"
                shutil.rmtree(output_dir, ignore_errors=True)
            assert cli.main(words) == 0, words


def test_an_export_carries_the_template_that_it_was_trained_with(desk):
    Path("other.jinja").write_text(INST)
    assert cli.main(["train", "run.yaml", "--chat-template", "other.jinja", "--save-steps", "2"]) == 0
    for folder in ("final", "checkpoint-2"):
        assert AutoTokenizer.from_pretrained(f"runs/chats/{folder}").chat_template == INST


def recipe_command(recipe, name):
    return shlex.split(re.search(rf"^#   headrace ({name} {recipe} .*)", (ROOT / recipe).read_text(), re.MULTILINE)[1])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_the_hardware_that_it_names(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[load_options(ROOT / recipe, {}).model]))
    assert cli.main([*recipe_command(recipe, "plan"), "--model", str(tmp_path / "config.json"), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"], plan["obstacle"]
    (row,) = [line for line in prose("docs/training.md").splitlines() if f"(../{recipe})" in line]
    stated = re.search(r"(\d+) GiB of free host memory", row)
    host = sum(size for kind, size in plan["host_memory_bytes"].items() if kind != "available")
    assert host <= (int(stated[1]) << 30 if stated else 0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains(recipe, desk):
    assert cli.main(recipe_command(recipe, "train")) == 0
    assert Path(load_options(Path(recipe), {}).output_dir, "final/config.json").is_file()


def test_the_batch_script_starts_a_torchrun_for_all_gpus_of_all_nodes(tmp_path):
    for name, body in {"scontrol": "printf 'first\\nsecond\\n'", "srun": 'printf "%s\\n" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "JOB_NODELIST": "first,second",
        "JOB_NUM_NODES": "2",
        "JOB_ID": "7",
        "GPUS_ON_NODE": "8",
        "CPUS_ON_NODE": "9",
    }
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **{f"SLURM_{key}": x for key, x in job.items()}}
    script = ["bash", ROOT / "recipes/slurm.sh", "my run.yaml"]
    words = subprocess.check_output(script, env=environment, text=True).splitlines()
    assert "torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint first:" in " ".join(words)
    assert words[words.index("-m") :] == ["-m", "headrace", "train", "my run.yaml", "--nproc", "16", "--resume"]


def test_the_options_page_has_every_option_and_no_other():
    rows = [line.split("|")[1] for line in prose("docs/options.md").splitlines() if line.startswith("| `--")]
    listed = re.findall(r"`(--[\w-]+)`", "".join(rows))
    assert sorted(listed) == sorted(flag(field.name) for field in dataclasses.fields(Options))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in prose("README.md")] == ["README.md"]


def test_the_readme_gives_the_test_command_that_ci_runs():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert ("bash", command + "\n") in blocks("README.md", "bash")

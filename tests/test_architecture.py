"""The rules of docs/architecture.md that can be read off the source."""

import ast
from pathlib import Path

import headrace

ROOT = Path(headrace.__file__).parent
LAYERS = ["__main__", "__init__", "cli", "commands", "train", "checkpoint", "data"]
LAYERS += ["planner", "runtime", "schedule", "model", "kernels"]
LAYERS += ["work", "formats", "config", "run_file", "option_values", "in_memory", "hooks", "errors"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    upward = [
        (path, name)
        for path in ROOT.rglob("*.py")
        for name in imports(path)
        if name[0] == "headrace"
        and LAYERS.index(name[1]) < LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    ]
    assert upward == []


def test_the_schedule_is_plain_data():
    names = [name for path in (ROOT / "schedule").rglob("*.py") for name in imports(path)]
    assert names
    assert [
        name
        for name in names
        if name[0] == "torch" or (name[0] == "headrace" and name[1] not in ("schedule", "work", "formats", "errors"))
    ] == []


def test_the_step_knows_no_options_files_or_display():
    paths = [*(ROOT / "train" / "step").glob("*.py"), ROOT / "train" / "optim" / "adamw.py"]
    names = {".".join(name[1:3]) for path in paths for name in imports(path) if name[0] == "headrace"}
    assert "runtime.executor" in names
    assert {name for name in names if name.startswith(("config", "checkpoint", "train.logs", "train.setup"))} == set()

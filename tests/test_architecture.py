"""The rules of docs/architecture.md that can be read off the source."""

import ast
import functools
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import headrace

ROOT = Path(headrace.__file__).parent
LOOSE = ["__init__", "__main__", "errors"]
LAYERS = ["__main__", "__init__", "cli", "api", "train", "engine", "checkpoint", "data"]
LAYERS += ["planner", "runtime", "schedule", "model", "kernels", "config", "base", "errors"]


@functools.cache
def modules(root):
    """Each module's syntax tree, by its path within the package, such as ("train", "logs", "__init__")."""
    paths = sorted(root.rglob("*.py"))
    return {path.relative_to(root).with_suffix("").parts: ast.parse(path.read_text()) for path in paths}


def imported_names(tree):
    """The dotted names that a module imports, also within functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


@functools.cache
def imports(root):
    """Pairs of a module and one of the package that it imports."""
    trees = modules(root)
    pairs = []
    for module, tree in trees.items():
        for package, *name in imported_names(tree):
            if package == root.name:
                candidates = [(*name, "__init__"), tuple(name), (*name[:-1], "__init__"), tuple(name[:-1])]
                pairs.append((module, next(candidate for candidate in candidates if candidate in trees)))
    return pairs


def cycles(root):
    """A cycle for each folder that has one among its subfolders and its own modules.

    A subfolder is one node with all that is below it, and the folder's own modules are another. Only the three loose
    modules at the top count one by one, since `__init__` is above everything and `errors` below.
    """

    def node(module, depth):
        return "/".join(module[: depth + 1] if len(module) > depth + 1 or depth == 0 else (*module[:depth], "*.py"))

    graphs = defaultdict(lambda: defaultdict(set))
    for importer, imported in imports(root):
        depth = 0
        while depth < min(len(importer), len(imported)) - 1 and importer[depth] == imported[depth]:
            depth += 1
        if node(importer, depth) != node(imported, depth):
            graphs[importer[:depth]][node(importer, depth)].add(node(imported, depth))
    result = []
    for graph in graphs.values():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            result.append(sorted(set(error.args[1])))
    return result


def loose_modules(root):
    return sorted(path.name for path in root.glob("*.py") if path.stem not in LOOSE)


def is_re_export(statement):
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
            return True
        case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List()):
            return True
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=[]):
            return all(map(is_re_export, statement.body))
    return False


def inits_with_logic(root):
    """The package's own `__getattr__` is a re-export too, which puts off the import of torch."""

    def is_lazy_re_export(module, statement):
        return module == ("__init__",) and isinstance(statement, ast.FunctionDef) and statement.name == "__getattr__"

    return [
        "/".join(module)
        for module, tree in modules(root).items()
        if module[-1] == "__init__" and not all(is_re_export(x) or is_lazy_re_export(module, x) for x in tree.body)
    ]


def importers_of_cli(root):
    pairs = imports(root)
    return ["/".join(module) for module, other in pairs if other[0] == "cli" and module[0] not in ("cli", "__main__")]


RULES = [cycles, loose_modules, inits_with_logic, importers_of_cli]


@pytest.mark.parametrize("rule", RULES)
def test_the_package_keeps_the_rule(rule):
    assert rule(ROOT) == []


SOUND = {
    "__init__.py": "from toy.top.run import run\n__all__ = ['run']\ndef __getattr__(name): ...",
    "__main__.py": "from toy.cli import main",
    "errors.py": "",
    "cli/__init__.py": "'Its docstring.'\nfrom toy.cli.entry import main",
    "cli/entry.py": "import toy.top.run",
    "top/__init__.py": "",
    "top/run.py": "from toy.top.a import one\nfrom toy.top import shared\nfrom toy.low.leaf import x",
    "top/shared.py": "import toy.top.run",
    "top/a/one.py": "from toy.top.b.deep.two import x\nfrom toy.errors import UserError",
    "top/a/other.py": "",
    "top/b/deep/two.py": "",
    "top/b/three.py": "import toy.top.b.deep.two",
    "low/leaf.py": "import os",
}


@pytest.mark.parametrize(
    ("path", "source", "rule", "expected"),
    [
        ("low/leaf.py", "import toy.errors", None, None),
        ("low/leaf.py", "from toy.top.a import other", cycles, [["low", "top"]]),
        ("low/leaf.py", "from toy import run", cycles, [["__init__", "low", "top"]]),
        ("top/b/three.py", "def f():\n    import toy.top.a.other", cycles, [["top/a", "top/b"]]),
        ("top/a/other.py", "if TYPE_CHECKING:\n    from toy.top.shared import X", cycles, [["top/*.py", "top/a"]]),
        ("top/b/three.py", "from toy.top import shared", cycles, [["top/*.py", "top/a", "top/b"]]),
        ("top/b/deep/four.py", "from toy.top.b import three", cycles, [["top/b/*.py", "top/b/deep"]]),
        ("helpers.py", "", loose_modules, ["helpers.py"]),
        ("top/__init__.py", "def __getattr__(name): ...", inits_with_logic, ["top/__init__"]),
        ("top/a/__init__.py", "TABLE = {}", inits_with_logic, ["top/a/__init__"]),
        ("__init__.py", "if TYPE_CHECKING:\n    def fit(): ...", inits_with_logic, ["__init__"]),
        ("api/fit.py", "from toy.cli import main", importers_of_cli, ["api/fit"]),
    ],
)
def test_a_breach_in_a_made_up_package_is_found_by_its_rule_alone(tmp_path, path, source, rule, expected):
    root = tmp_path / "toy"
    for name, text in (SOUND | {path: source}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    assert [each(root) for each in RULES] == [expected if each is rule else [] for each in RULES]


def test_imports_point_down():
    assert [
        (module, other) for module, other in imports(ROOT) if LAYERS.index(other[0]) < LAYERS.index(module[0])
    ] == []


@pytest.mark.parametrize("package", ["base", "config", "schedule"])
def test_plain_data_needs_neither_torch_nor_the_model(package):
    """Only annotations may name torch."""
    needs = {other[0] for module, other in imports(ROOT) if module[0] == package}
    assert needs <= {package, "base", "errors"}
    trees = [tree for module, tree in modules(ROOT).items() if module[0] == package]
    assert trees
    statements = [x for tree in trees for x in tree.body if not (isinstance(x, ast.If) and is_re_export(x))]
    assert [name for statement in statements for name in imported_names(statement) if name[0] == "torch"] == []


def test_the_engine_knows_no_options_files_or_display():
    needs = {other[0] for module, other in imports(ROOT) if module[0] == "engine"}
    assert "runtime" in needs
    assert needs.isdisjoint({"config", "checkpoint", "train"})

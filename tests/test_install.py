"""What a wheel needs, which a test in the checkout would not miss."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_file_that_is_no_module_is_package_data():
    package = ROOT / "src/headrace"
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["headrace"]
    shipped = {path for pattern in patterns for path in package.glob(pattern)}
    others = {path for path in package.rglob("[!.]*") if path.is_file() and path.suffix not in (".py", ".pyc")}
    assert others == shipped

"""The table in docs/architecture.md is the rule: a package imports only from lower layers."""

import ast
import re

from paths import ROOT

SOURCE = ROOT / "src/playalike"


def test_packages_import_only_from_lower_layers():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    layers = {name: int(layer) for layer, name in re.findall(r"^\| (\d) \| `(\w+)`", page, re.M)}
    packages = {
        path: path.relative_to(SOURCE).parts[0].removesuffix(".py") for path in SOURCE.rglob("*.py")
    }
    del packages[SOURCE / "__init__.py"]
    assert layers.keys() == set(packages.values())
    for path, package in packages.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "playalike":
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert name == package or layers[name] < layers[package], (
                        f"{path} imports {name}"
                    )

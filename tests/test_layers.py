"""Imports run one way, from later layers to earlier ones."""

import re
from pathlib import Path

import pytest

import jaxlogreg

LAYERS = [
    "_arrays",
    "_lanes",
    "_linalg",
    "_forks",
    "_precision",
    "_errors",
    "_files",
    "_status",
    "core",
    "_engine",
    "_input",
    "_model",
    "_fitting",
    "_paths",
    "_inference",
    "_checking",
    "plot",
    "testing",
    "_api",
    "__init__",
    "sklearn",
    "_cli",
    "__main__",
]


ENGINE = [
    "__init__",
    "likelihoods",
    "objective",
    "sources",
    "costs",
    "policy",
    "curvature",
    "solver",
    "problem",
    "conditioning",
    "survey",
    "start",
    "span",
    "descent",
    "working_set",
    "run",
    "separation",
    "standardize",
    "absent",
    "ties",
    "sensitivity",
    "implicit",
]
ROOT = Path(jaxlogreg.__file__).parent


@pytest.mark.parametrize(("root", "layers"), [(ROOT, LAYERS), (ROOT / "_engine", ENGINE)])
def test_imports_run_one_way(root, layers):
    package = re.escape(".".join(root.relative_to(ROOT.parent).parts))
    for file in root.rglob("*.py"):
        text, layer = file.read_text(), layers.index(Path(file.relative_to(root).parts[0]).stem)
        imports = re.findall(rf"(?:from|import) {package}\.(\w+)", text)
        if layers is ENGINE:
            imports += ", ".join(re.findall(rf"from {package} import (.+)", text)).split(", ")
        for imported in filter(None, imports):
            assert layers.index(imported) <= layer, f"{file} imports {imported}"

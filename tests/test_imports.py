"""The import graph, read from the source: imports in functions and under TYPE_CHECKING count too."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASE = "base"  # the modules directly in probestore/
PACKAGE_ORDER = [
    BASE, "kernels", "data", "recipes", "cluster", "models", "engine", "store", "probes", "calibration", "guard",
    "harvesting", "training", "sweeps", "report", "serving", "workflows", "cli",
]  # fmt: skip
LAZY_PACKAGES = ["probestore", "probestore.data", "probestore.probes"]


def read_imports(directory):
    """Pairs of a module under `directory` and a dotted name that it imports."""
    for path in sorted((ROOT / directory).rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def get_package_index(dotted_name):
    package = [*dotted_name.split("."), BASE][1]
    return PACKAGE_ORDER.index(package if (ROOT / "probestore" / package).is_dir() else BASE)


def test_packages_import_only_from_lower_packages():
    upward_imports = [
        (module, name)
        for module, name in read_imports("probestore")
        if module not in [*LAZY_PACKAGES, "probestore.__main__"]
        and name.startswith("probestore.")
        and get_package_index(name) > get_package_index(module)
    ]
    assert upward_imports == []


@pytest.mark.parametrize("package", LAZY_PACKAGES)
def test_lazy_exports_are_declared_for_type_checkers_and_unused_internally(package):
    export_modules, imports = importlib.import_module(package)._EXPORT_MODULES, set(read_imports("probestore"))
    assert {(package, f"{module}.{name}") for name, module in export_modules.items()} <= imports
    assert not {f"{package}.{name}" for name in export_modules} & {name for _, name in imports}


@pytest.mark.parametrize(
    ("directory", "forbidden_packages"),
    [
        ("probestore", {"tests", "testing", "benchmarks"}),
        ("testing", {"tests", "benchmarks"}),
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
        *((f"probestore/{package}", {"ray", "zarr"}) for package in ("kernels", "models", "engine", "guard")),
    ],
)
def test_directory_has_no_forbidden_import(directory, forbidden_packages):
    assert [pair for pair in read_imports(directory) if pair[1].split(".")[0] in forbidden_packages] == []

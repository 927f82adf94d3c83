"""pyproject.toml declares what the package imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT_DIRECTORY = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT_DIRECTORY / "pyproject.toml").read_text())["project"]
REQUIREMENTS = {
    canonicalize_name(requirement.name): requirement
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, group)
}
DOCUMENTED_IMPORTS = {"zarr"}  # the reader in docs/format.md
SOURCES = {
    path.relative_to(ROOT_DIRECTORY).as_posix(): path.read_text()
    for path in (ROOT_DIRECTORY / "probestore").rglob("*.py")
}


def find_imported_packages():
    modules = set()
    for source in SOURCES.values():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def test_dependencies_equal_imports():
    packages = find_imported_packages() - sys.stdlib_module_names - {"probestore"} | DOCUMENTED_IMPORTS
    distributions = packages_distributions()
    assert {canonicalize_name(distributions.get(package, [package])[0]) for package in packages} == set(REQUIREMENTS)


def test_package_does_not_import_unittest():
    assert "unittest" not in find_imported_packages()


def test_private_ray_api_is_used_in_one_module():
    markers = ("ray._", "from ray import _", "._actor_id")
    paths = [path for path, source in SOURCES.items() if any(marker in source for marker in markers)]
    assert paths == ["probestore/cluster/ray_internals.py"]


def test_ray_is_bounded_to_the_tested_minor_version():
    tested_version, specifier = Version(version("ray")), REQUIREMENTS["ray"].specifier
    assert tested_version in specifier
    assert f"{tested_version.major}.{tested_version.minor + 1}" not in specifier

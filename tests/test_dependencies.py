"""Whatever the source imports is declared, rather than brought along by another package."""

import ast
import importlib.metadata
import re
import sys

from support import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# An integration imports the framework that its user already has.
FRAMEWORKS = {"accelerate", "jax", "keras", "lightning", "pytest", "pytorch_lightning"}
FRAMEWORKS |= {"torch", "transformers"}
BUILT_IN = {*sys.stdlib_module_names, "tomllib", "otel_ml"}


def declared_distributions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"]
    for extra, more in project["optional-dependencies"].items():
        if extra != "dev":
            requirements += more
    return {re.match(r"[\w.-]+", requirement)[0] for requirement in requirements} - {"otel-ml"}


def modules_of(distribution):
    """By its files, as several distributions share `google` and `opentelemetry`."""
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:  # An extra, or one for another Python.
        return set()
    code = (file for file in files if file.suffix in (".py", ".so", ".pyd"))
    dotted = (".".join([*file.parent.parts, file.name.partition(".")[0]]) for file in code)
    return {name.removesuffix(".__init__") for name in dotted}


def imports_of_the_source():
    """For each import, the names that its module may have."""
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((alias.name,) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((node.module, f"{node.module}.{alias.name}") for alias in node.names)


def undeclared(imports, distributions):
    modules = set().union(*map(modules_of, distributions))
    known = BUILT_IN | FRAMEWORKS | distributions
    return {
        names[0]
        for names in imports
        if names[0].partition(".")[0] not in known and modules.isdisjoint(names)
    }


def test_every_third_party_import_is_declared():
    imports, declared = set(imports_of_the_source()), declared_distributions()

    assert undeclared(imports, declared) == set()
    assert undeclared(imports, declared - {"googleapis-common-protos"}) == {"google.rpc"}

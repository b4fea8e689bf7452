"""Digests of the user's own code, by which runs from before and after an edit are told apart."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# `results.json` records the versions of these.
_FRAMEWORKS = ("crwn_avalanche", "avalanche")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@functools.cache  # the files may change while a command runs, but the imported code does not
def code_digest(module: str, target: Any) -> str | None:
    """Return a digest of ``module``, which holds ``target``, and of the user's modules that it imports.

    Comments, docstrings and layout do not count. Returns None for this package's code and for Avalanche's.
    """
    home = module.partition(".")[0]
    if home in _FRAMEWORKS:
        return None
    trees: dict[str, Any] = {}
    waiting = list(_with_parents(module))
    while waiting:
        if (name := waiting.pop()) in trees or (path := _source_of(name, home)) is None:
            continue
        try:
            tree = ast.parse(path.read_bytes())
        except SyntaxError:  # in a module that only a function imports, which will fail if it is called
            continue
        trees[name] = _plain(tree)
        waiting += _imports(tree, name if path.stem == "__init__" else name.rpartition(".")[0])
    return hashlib.sha256(ascii(sorted(trees.items())).encode()).hexdigest()[:16]


def _source_of(module: str, home: str) -> Path | None:
    """Find a module's file without importing it. Of installed libraries, only the package ``home`` counts."""
    top, *below = module.split(".")
    if top in (*_FRAMEWORKS, "__main__") or (top in sys.stdlib_module_names and top != home):
        return None
    loaded = sys.modules.get(top)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(top)
    for part in below:
        places = list((spec and spec.submodule_search_locations) or ())
        spec = importlib.machinery.PathFinder.find_spec(part, places)
    if not (spec and spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file()):
        return None
    libraries = [sysconfig.get_path("purelib"), *site.getsitepackages(), site.getusersitepackages()]
    is_installed = any(map(Path(spec.origin).is_relative_to, libraries))
    return None if is_installed and top != home else Path(spec.origin)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield every name that an import statement may load as a module, those inside functions included."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            for alias in node.names:
                yield from _with_parents(".".join(filter(None, (base, node.module, alias.name))))


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


def _plain(node: Any) -> Any:
    """Return a syntax tree as lists. Unlike ``ast.dump``, it omits the empty fields that each Python adds."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = dict(ast.iter_fields(node))
    if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    kept = [(key, _plain(value)) for key, value in fields.items() if value not in (None, [])]
    return [type(node).__name__, kept]

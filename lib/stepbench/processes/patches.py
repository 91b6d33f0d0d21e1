"""Finding what a program has changed in installed packages, which a fresh import would undo.

A package also changes its own values as it runs, such as whether it has loaded its plug-ins. A
worker must not get those, so each value is held against what the module's source says of it.
"""

import ast
import re
import sys
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cache, partial, partialmethod
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from stepbench import inputs

Place = tuple[str, ...]  # a module's name, and the attributes that lead from it to a value

PLAIN = {bool, int, float, str, type(None)}
CODE = FunctionType, BuiltinFunctionType, type, partial
DEFINITION = re.compile(r"(?m)^(?:def|class) (\w+)(.*(?:\n(?:[ \t#)].*)?$)*)")
ASSIGNMENT = re.compile(r"(?m)^ *(\w+)(?::[^=\n]+)? = (.*)")
SETTER = re.compile(r"(set|enable|disable)_")


def _literals(texts: list[str]) -> list[Any]:
    found = []
    for text in texts:
        with suppress(ValueError, TypeError, SyntaxError):
            found.append(ast.literal_eval(text))
    return found


def globals_in(text: str) -> set[str]:
    """Return the names that this source declares as global."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^[ \t]*global (.*)", text))))


def text_of(file: str) -> str:
    """Return a module's source, or nothing if it is compiled or gone."""
    try:
        return Path(file).read_text("utf-8", errors="replace") if file.endswith(".py") else ""
    except OSError:
        return ""


@cache
def _defined(file: str) -> set[str]:
    """Return a module's functions and classes, unless it gives their names other values too."""
    text = "\n" + text_of(file)
    return set(re.findall(r"\n(?:def|class) (\w+)", text)) - set(re.findall(r"\n(\w+) = ", text))


@cache
def _defaults(file: str) -> dict[str, list[Any]]:
    """Return what a fresh import may give each of a module's settings.

    A setting has a setter, or is a public constant that none of the module's code changes.
    """
    text = text_of(file)
    bodies, assigned = dict(DEFINITION.findall(text)), dict[str, list[str]]()
    for name, value in ASSIGNMENT.findall(DEFINITION.sub("", text)):
        assigned.setdefault(name, []).append(value)
    settable = globals_in("\n".join(it for name, it in bodies.items() if SETTER.match(name)))
    state, defaults = globals_in(text), {}
    for name, values in assigned.items():
        if name in settable or not (name in state or name.startswith("_")):
            literals = _literals(values)
            if literals and (name in settable or len(literals) == len(values)):
                defaults[name] = literals
    return defaults


@cache
def _installed_in(folder: Path) -> set[str]:
    """Return the packages that pip has put into a folder, as it does with --target."""
    lines = (record.read_text().splitlines() for record in folder.glob("*.dist-info/RECORD"))
    return {re.split(r"[/.,]", line)[0] for some in lines for line in some}


@cache
def is_own(name: str, file: str) -> bool:
    """Whether a module is the user's own, and not an installed one."""
    if not inputs.is_users(file):
        return False
    folders = Path(file).parents[name.count(".") + (Path(file).stem == "__init__") :]
    return not folders or name.partition(".")[0] not in _installed_in(folders[0])


@cache
def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (type(file) is str and is_own(module, file))


def _written_by_user(code: Any) -> bool:
    """A decorator may have given it the name of what it replaces, but not that one's globals."""
    if type(code) is FunctionType:
        return _is_users(code.__globals__.get("__name__", ""))
    if type(code) in (staticmethod, classmethod):
        return _written_by_user(code.__func__)
    return type(code) in (partial, partialmethod) and _written_by_user(code.func)


def _is_another(name: str, code: Any, package: str, file: str) -> bool:
    """Whether this is the user's, or stands where the source defines something that it is not."""
    home, label = str(getattr(code, "__module__", "")), getattr(code, "__qualname__", "")
    if _is_users(home):
        return True
    if "<" in label or (label.rpartition(".")[2] == name and home.startswith(package)):
        return False  # A decorator may return any closure, or give a function another's name.
    is_renamed = type(code) is FunctionType and code.__code__.co_filename == file
    return not (is_renamed and code.__code__.co_name == name) and name in _defined(file)


def _changed(module: ModuleType, file: str) -> Iterator[tuple[Place, Any]]:
    home, package = module.__name__, module.__name__.partition(".")[0]
    for name, value in list(vars(module).items()):
        if (kind := type(value)) in PLAIN:
            is_setting = package != "torch" and name[:2] != "__"  # `flags` carries torch's.
            if is_setting and value not in _defaults(file).get(name, [value]):
                yield (home, name), value
        elif issubclass(kind, CODE):
            if _written_by_user(value) or _is_another(name, value, package, file):
                yield (home, name), value
            elif issubclass(kind, type) and value.__module__ == home:
                methods = list(vars(value).items())
                yield from (((home, name, m), it) for m, it in methods if _written_by_user(it))


def _installed(packages: Container[str]) -> Iterator[tuple[ModuleType, str]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages and type(module) is ModuleType:
            file = vars(module).get("__file__")
            if name == module.__name__ and type(file) is str and not is_own(name, file):
                yield module, file


def found(packages: Container[str]) -> dict[Place, Any]:
    """Return what is not as it was installed: functions, classes, methods and settings."""
    return dict(each for module in _installed(packages) for each in _changed(*module))


def passed_by(patched: dict[Place, Any], packages: Container[str]) -> list[str]:
    """Return the modules that may have imported a name before it was patched, and so lack it."""
    names = {place[1]: value for place, value in patched.items() if len(place) == 2}
    return [
        module.__name__
        for module, _ in (_installed(packages) if names else ())
        if any(vars(module).get(name, value) is not value for name, value in names.items())
    ]

"""Finding what a program has changed in installed packages, which a fresh import would undo.

A package also changes its own values as it runs, such as whether it has loaded its plug-ins. A
worker must not get those, so each value is held against what the module's source says of it.
"""

import ast
import operator
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial, partialmethod
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from stepbench import inputs

Place = tuple[str, ...]  # a module's name, and the attributes that lead from it to a value

PLAIN = {bool, int, float, str, tuple, type(None)}
CODE = FunctionType, BuiltinFunctionType, type, partial, partialmethod
WRAPPERS = {partial: "func", partialmethod: "func", property: "fget"}
WRAPPERS |= dict.fromkeys((staticmethod, classmethod), "__func__")
DEFINITION = re.compile(r"(?m)^(?:def|class) (\w+)(.*(?:\n(?:[ \t#)].*)?$)*)")
ASSIGNMENT = re.compile(r"(?m)^ *(\w+)(?::[^=\n]+)? = (.*)")
SETTER = re.compile(r"(set|enable|disable)_")

_searched: dict[str, tuple[list[Any], dict[Place, Any]]] = {}  # a package's values and patches


def _literals(texts: list[str]) -> list[str]:
    found = []
    for text in texts:
        with suppress(ValueError, TypeError, SyntaxError):
            found.append(repr(ast.literal_eval(text)))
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
    """Return the names of the functions and classes at the top level of a module."""
    return set(re.findall(r"\n(?:def|class) (\w+)", "\n" + text_of(file)))


@cache
def _is_own_name(file: str, name: str, elsewhere: bool) -> bool:
    """Whether a module gives this name to its namesake, which may be defined `elsewhere`."""
    text, name = text_of(file), re.escape(name)
    if re.search(rf"\n{name} = \w+\(\s*[\w.]+\.{name}\b", text):  # such as a compiled function
        return True
    return elsewhere and not re.search(
        rf"{name}(?:(?<!\w{name})(?:[:,].*)? = |(?<=as {name})\b)", text
    )


@cache
def _is_method(file: str, owner: str, name: str) -> bool:
    """Whether the source defines this method, and nowhere gives its name another value."""
    text = text_of(file)
    start = re.search(rf"\nclass {re.escape(owner)}\b", text)
    definition = start and DEFINITION.match(text, start.start() + 1)
    return bool(definition and f"\n    def {name}(" in definition[2]) and f"{name} = " not in text


@cache
def _defaults(file: str) -> dict[str, list[str]]:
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


def _homes(value: Any, depth: int = 8) -> Iterator[str]:
    """Yield the modules that define this and what it wraps, whatever a decorator has named it."""
    if (kind := type(value)) is FunctionType:
        home, inner = value.__globals__.get("__name__", ""), vars(value).get("__wrapped__")
    elif kind in WRAPPERS:
        home, inner = "", getattr(value, WRAPPERS[kind])
    else:
        home, inner = (value if issubclass(kind, type) else kind).__module__, None
    yield str(home)
    if inner is not None and depth:
        yield from _homes(inner, depth - 1)


def is_users_code(value: Any) -> bool:
    return (type(value) in WRAPPERS or callable(value)) and any(map(_is_users, _homes(value)))


def bears_another_name(function: FunctionType) -> bool:
    """Whether a pickle would name an installed function for this one, as after functools.wraps."""
    return is_users_code(function) and not _is_users(str(function.__module__))


class _Module(NamedTuple):
    name: str
    values: dict[str, Any]
    file: str


def _is_another(code: Any, place: Place, file: str, defined: set[str]) -> bool:
    """Whether this function or class is not the one that the source gives its name to."""
    name, wanted, title = place[-1], ".".join(place[1:]), getattr(code, "__qualname__", "")
    if type(code) is FunctionType:
        if "get_compiler_config" in vars(code):  # torch.compile keeps a function's names.
            return "compile(" not in text_of(file)
        if code.__code__.co_filename == file and code.__code__.co_qualname == wanted:
            return False
    if "<" in title or "._" in place[0]:  # A factory returns closures, and internals are generated.
        return False
    if len(place) == 3:
        return title != wanted and _is_method(file, *place[1:])
    if title.rpartition(".")[2] != name:
        return _is_own_name(file, name, name in defined)
    is_foreign = not str(code.__module__).startswith(place[0].partition(".")[0])
    return is_foreign and name in _defined(file) and _is_own_name(file, name, True)


def _changed(
    values: Mapping[str, Any], at: Place, file: str, defined: set[str]
) -> Iterator[tuple[Place, Any]]:
    """Yield the patches among the values of a module or a class."""
    has_settings = len(at) == 1 and at[0].partition(".")[0] != "torch"  # `flags` carries torch's.
    for name, value in list(values.items()):
        if (kind := type(value)) in PLAIN:
            defaults = has_settings and name[:2] != "__" and _defaults(file).get(name)
            if defaults and repr(value) not in defaults:
                yield (*at, name), value
        elif kind in WRAPPERS or callable(value):
            place, is_code = (*at, name), issubclass(kind, CODE)
            if is_users_code(value) or (is_code and _is_another(value, place, file, defined)):
                yield place, value
            elif len(at) == 1 and issubclass(kind, type) and value.__module__ == at[0]:
                yield from _changed(vars(value), place, file, defined)


def _installed(package: str) -> Iterator[_Module]:
    """Yield a package's imported modules, without loading one that is lazy."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and issubclass(type(module), ModuleType):
            values = object.__getattribute__(module, "__dict__")
            file = values.get("__file__")
            if values.get("__name__") == name and type(file) is str and not is_own(name, file):
                yield _Module(name, values, file)


def _is_alias(place: Place, odd: dict[Place, Any], modules: list[_Module]) -> bool:
    """Whether it was only imported from a module whose source gives it this second name."""
    name, code = place[-1], odd[place]
    if type(code) in PLAIN or is_users_code(code):
        return False
    return any(it.values.get(name) is code and (it.name, name) not in odd for it in modules)


def _search(modules: list[_Module]) -> dict[Place, Any]:
    defined = {name for module in modules for name in _defined(module.file)}
    odd = dict(it for m in modules for it in _changed(m.values, (m.name,), m.file, defined))
    odd.pop(("torch", "Storage"), None)  # It follows the default dtype.
    return {place: value for place, value in odd.items() if not _is_alias(place, odd, modules)}


def found(packages: Iterable[str]) -> dict[Place, Any]:
    """Return what is not as it was installed: functions, classes, methods and settings."""
    patched: dict[Place, Any] = {}
    for package in sorted(packages):
        modules = list(_installed(package))
        values = [value for module in modules for value in module.values.values()]
        for owner in {id(it): it for it in values if issubclass(type(it), type)}.values():
            values += vars(owner).values()
        before, patches = _searched.get(package, ([], {}))
        if len(before) != len(values) or not all(map(operator.is_, before, values)):
            _searched[package] = values, (patches := _search(modules))
        patched |= patches
    return patched


def made_by(imported: Iterable[str], packages: Iterable[str]) -> Iterator[Place]:
    """Yield where the user's modules among those just imported have put code of their own.

    Every worker asks this, so it looks only at the names that occur in their source.
    """
    users = set(filter(_is_users, imported))
    source = " ".join(text_of(sys.modules[name].__file__ or "") for name in users)
    words = set(re.findall(r"\w+", source))
    for module in (it for package in packages if words for it in _installed(package)):
        owners: dict[Place, Mapping[str, Any]] = {(module.name,): module.values}
        for name, value in module.values.items():
            if issubclass(type(value), type) and value.__module__ == module.name:
                owners[module.name, name] = vars(value)
        for at, values in owners.items():
            for name in values.keys() & words:
                if is_users_code(values[name]) and not users.isdisjoint(_homes(values[name])):
                    yield *at, name


def passed_by(patched: dict[Place, Any], packages: Iterable[str]) -> list[str]:
    """Return the modules that may have imported a name before it was patched, and so lack it."""
    names = {place[1]: value for place, value in patched.items() if len(place) == 2}
    return [
        module.name
        for package in (sorted(packages) if names else ())
        for module in _installed(package)
        if any(module.values.get(name, value) is not value for name, value in names.items())
    ]

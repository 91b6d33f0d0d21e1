"""The loop statements around a script's steps: finding them, and having them report to us.

Tracing their lines would slow every step, so their files are compiled with these changes:

    with reporter:  # the outermost loop, to stop the script after it
        for batch in reporter.over(0, loader):  # each `for`, to count and to skip its items
            if reporter.divides(place, n, 500, 0):  # in place of `n % 500 == 0`
                ...
            if reporter.compares(place, n, 9000):  # in place of `n >= 9000`, before a `break`

This needs no torch.
"""

import ast
import builtins
import inspect
import linecache
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any, NamedTuple

from stepbench import inputs

NAME = "__stepbench_loop__"
SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
LOOPS = ast.For, ast.While
# A test outside the loops is followed if its counter has such a name, as in a callback.
COUNTER = re.compile(r"(step|iter|epoch|update|batch)[^%\n\"]* % ", re.IGNORECASE)
COMPARISONS = {ast.Eq: "eq", ast.Gt: "gt", ast.GtE: "ge", ast.Lt: "lt", ast.LtE: "le"}

Stack = tuple[tuple[str, int], ...]  # each frame's file and line, the innermost first


class Loop(NamedTuple):
    file: str
    first: int  # its lines
    last: int
    kind: str = "comprehension"  # or "while", "count" as in `for _ in range(n)`, or "for"
    exits: tuple[int, ...] = ()  # the lines of each `break` and `return` in it

    def raised(self, error: BaseException) -> bool:
        """Whether the error came from within this loop."""
        places = traceback.walk_tb(error.__traceback__)
        lines = (line for frame, line in places if frame.f_code.co_filename == self.file)
        return any(self.first <= line <= self.last for line in lines)


def stack_of(frame: FrameType) -> Stack:
    return tuple((each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))


def _statements_at(file: str, line: int) -> list[ast.stmt]:
    """Return the statements of one scope that hold this line, the outermost first."""
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file
    if is_pythons or file.startswith(("<", inputs.PACKAGE)):
        return []
    source = "".join(linecache.getlines(file))
    if not inputs.is_users(file) and "torch" not in source:  # such as Fire, which only calls `main`
        return []
    found: list[ast.stmt] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            found = [] if isinstance(node, SCOPES) else [*found, node]
    return found


def _exits(node: ast.AST, nested: bool = False) -> Iterator[int]:
    """Yield the lines at which a loop can be left before its end."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not nested):
            yield child.lineno
        elif not isinstance(child, SCOPES):
            yield from _exits(child, nested or isinstance(child, LOOPS))


def _describe(file: str, node: ast.For | ast.While) -> Loop:
    kind = "while"
    if isinstance(node, ast.For):
        calls = (each for each in ast.walk(node.iter) if isinstance(each, ast.Call))
        counts = any(ast.unparse(c.func).endswith("range") and len(c.args) < 3 for c in calls)
        kind = "count" if counts else "for"
    return Loop(file, node.lineno, node.end_lineno or 0, kind, tuple(_exits(node)))


def loops_in(stack: Stack) -> tuple[Loop, ...]:
    """Return each `for` and `while` on this stack, outermost first, or else one comprehension."""
    found, others = [], []
    for file, line in reversed(stack):
        if file == f"{inputs.PACKAGE}scripts/hooks.py":  # What follows may be compiled.
            break
        statements = _statements_at(file, line)
        found += [_describe(file, node) for node in statements if isinstance(node, LOOPS)]
        for node in statements[-1:]:
            if any(isinstance(each, ast.comprehension) for each in ast.walk(node)):
                others.append(Loop(file, node.lineno, node.end_lineno or 0))
    return tuple(found or others[:1])


def _report(method: str, label: Any, *values: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load())
    return ast.Call(function, [ast.Constant(label), *values], [])


class _Remainders(ast.NodeTransformer):
    """Replaces `n % k == r`, `n % k != r` and `not n % k` in the test of an `if`."""

    def __init__(self, place: tuple[str, int]) -> None:
        self.place = place

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Compare(ast.BinOp(n, ast.Mod(), k), [ast.Eq() | ast.NotEq() as test], [rest]):
                call = _report("divides", (*self.place, node.col_offset), n, k, rest)
                new = call if isinstance(test, ast.Eq) else ast.UnaryOp(ast.Not(), call)
            case ast.UnaryOp(ast.Not(), ast.BinOp(n, ast.Mod(), k)):
                new = _report("divides", (*self.place, node.col_offset), n, k, ast.Constant(0))
            case ast.BoolOp() | ast.UnaryOp():
                return self.generic_visit(node)
            case _:
                return node
        return ast.copy_location(new, node)


def _limited(test: ast.expr, file: str, line: int, leaves_if: bool) -> ast.expr:
    """Replace a comparison that alone decides whether the loop is left, at this line."""
    if isinstance(test, ast.BoolOp):
        decides = isinstance(test.op, ast.Or) == leaves_if
        for at in range(0 if decides else len(test.values) - 1, len(test.values)):
            test.values[at] = _limited(test.values[at], file, line, leaves_if)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in COMPARISONS:
        label = file, line, test.col_offset, COMPARISONS[type(test.ops[0])], leaves_if
        return ast.copy_location(_report("compares", label, test.left, *test.comparators), test)
    return test


class _Reporting(ast.NodeTransformer):
    """Makes the changes in one file. `loops` are those of all files."""

    def __init__(self, file: str, loops: Sequence[Loop]) -> None:
        self.file = file
        self.levels = {loop[1:3]: n for n, loop in enumerate(loops) if loop.file == file}
        self.within = False  # whether the node runs as a part of the outermost loop
        self.in_helper = False  # or in another function, outside that function's own loops

    def _holds_inner_loop(self, node: ast.AST) -> bool:
        first, last = getattr(node, "lineno", 0), getattr(node, "end_lineno", 0)
        held = [level for (line, _), level in self.levels.items() if first <= line <= last]
        return bool(held) and 0 not in held

    def _around(self, node: ast.stmt, place: ast.stmt) -> ast.With:
        block = ast.With([ast.withitem(ast.Name(NAME, ast.Load()))], [node])
        return ast.copy_location(block, place)

    def visit(self, node: ast.AST) -> Any:
        level, outer = None, (self.within, self.in_helper)
        if isinstance(node, ast.stmt):
            level = self.levels.get((node.lineno, node.end_lineno or 0))
        if isinstance(node, (*SCOPES, *LOOPS)):
            self.within = level is not None or self._holds_inner_loop(node)
            self.in_helper = isinstance(node, ast.FunctionDef) and node.name != "forward"
        elif isinstance(node, ast.If) and self.in_helper and not self.within:
            if inputs.is_users(self.file) and COUNTER.search(ast.unparse(node.test)):
                node.test = _Remainders((self.file, node.lineno)).visit(node.test)
        elif isinstance(node, ast.If) and self.within and inputs.is_users(self.file):
            node.test = _Remainders((self.file, node.lineno)).visit(node.test)
            if isinstance(last := node.body[-1], ast.Break | ast.Return):
                node.test = _limited(node.test, self.file, last.lineno, True)
        if isinstance(node, ast.While) and level is not None and inputs.is_users(self.file):
            node.test = _limited(node.test, self.file, node.lineno, False)
        if isinstance(node, ast.For) and level is not None:
            node.iter = ast.copy_location(_report("over", level, node.iter), node.iter)
        if level is not None:  # A statement on the same lines is a part of this one.
            del self.levels[node.lineno, node.end_lineno]  # type: ignore[attr-defined]
        self.generic_visit(node)
        self.within, self.in_helper = outer
        if level != 0 or not isinstance(node, ast.stmt):
            return node
        if isinstance(node, LOOPS) and node.orelse:
            node.orelse.insert(0, self._around(ast.Pass(), node.orelse[0]))
        return self._around(node, node)


def _inner(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _inner(each)


def _is_changed(file: str, loops: Sequence[Loop]) -> bool:
    if any(loop.file == file for loop in loops):
        return True
    lines = linecache.getlines(file) if inputs.is_users(file) else ()
    return any("if " in line and COUNTER.search(line.replace("%", " % ")) for line in lines)


def _compiled(source: str | bytes, file: str, loops: Sequence[Loop], mode: str = "exec") -> Any:
    tree: Any = source
    if _is_changed(file, loops):
        tree = ast.fix_missing_locations(_Reporting(file, loops).visit(ast.parse(source, file)))
    return compile(tree, file, mode, dont_inherit=True)


def change_imported(loops: Sequence[Loop]) -> None:
    """If the fork server has imported a loop's module, as a Trainer's, replace its function."""
    files = {loop.file for loop in loops}
    for module in list(sys.modules.values()):
        if (
            isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and file in files
        ):
            for code in _inner(_compiled("".join(linecache.getlines(file)), file, loops)):
                if NAME in code.co_names:
                    named: Any = module
                    for name in code.co_qualname.split("."):
                        named = getattr(named, name, None)
                    function = inspect.unwrap(getattr(named, "__func__", named))
                    if inspect.isfunction(function) and function.__code__.co_filename == file:
                        function.__code__ = code


def report_to(reporter: object, loops: Sequence[Loop]) -> None:
    """Have these loops report to the `reporter`. Call this before the script runs."""
    plain = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if _is_changed(loader.path, loops):
            return _compiled(loader.get_data(loader.path), loader.path, loops)
        return plain(loader, name)

    vars(builtins)[NAME] = reporter
    vars(runpy)["compile"] = lambda source, file, mode: _compiled(source, file, loops, mode)
    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    change_imported(loops)

"""Compiling a script's files so that its loops report to us, since tracing would slow each step.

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
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from stepbench import inputs
from stepbench.scripts.statements import LOOPS, SCOPES, Loop

NAME = "__stepbench_loop__"
# A test outside the loops is followed if its counter has such a name, as in a callback.
COUNTER = re.compile(r"(step|iter|epoch|update|batch)[^%\n\"']*%[^\n]*(==|!=|:)", re.IGNORECASE)
COMPARISONS = {ast.Eq: "eq", ast.Gt: "gt", ast.GtE: "ge", ast.Lt: "lt", ast.LtE: "le"}


def _report(method: str, label: Any, *values: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load())
    return ast.Call(function, [ast.Constant(label), *values], [])


def _is_division(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == f"{NAME}.divides"


def _starts(test: ast.expr, counter: ast.expr) -> bool:
    """Whether a test only says from when on a counter counts, as `step > 0` does."""
    match test:
        case ast.Compare(left, [ast.Gt() | ast.GtE() | ast.NotEq()], [right]):
            own = {
                ast.unparse(n) for n in ast.walk(counter) if isinstance(n, ast.Name | ast.Attribute)
            }
            return ast.unparse(left) in own and not any(
                isinstance(n, ast.Call) for n in ast.walk(right)
            )
    return False


def _divided(test: ast.expr, file: str) -> ast.expr:
    """Replace `n % k == r`, `n % k != r` and `not n % k`, also among other conditions."""
    place, new = (file, test.lineno, test.col_offset), test
    match test:
        case ast.Compare(ast.BinOp(n, ast.Mod(), k), [ast.Eq() | ast.NotEq() as how], [rest]):
            new = _report("divides", place, n, k, rest)
            new = new if isinstance(how, ast.Eq) else ast.UnaryOp(ast.Not(), new)
        case ast.UnaryOp(ast.Not(), ast.BinOp(n, ast.Mod(), k)):
            new = _report("divides", place, n, k, ast.Constant(0))
        case ast.UnaryOp(ast.Not(), operand):
            test.operand = _divided(operand, file)
        case ast.BoolOp(how, values):
            test.values = [_divided(each, file) for each in values]
            call: Any = next(filter(_is_division, test.values), None)
            if call and isinstance(how, ast.And):
                starts = [each for each in test.values if _starts(each, call.args[1])]
                test.values = [ast.Constant(True) if e in starts else e for e in test.values]
                call.args += starts
                new = _report("holds", None, test)
    return ast.copy_location(new, test)


def _limited(test: ast.expr, file: str, line: int, level: int | None) -> ast.expr:
    """Replace a comparison that decides a `break` at this line, or the `while` at this `level`."""
    if isinstance(test, ast.BoolOp):
        decides = isinstance(test.op, ast.Or) == (level is None)
        for at in range(0 if decides else len(test.values) - 1, len(test.values)):
            test.values[at] = _limited(test.values[at], file, line, level and 0)
    elif isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in COMPARISONS:
        label = file, line, test.col_offset, COMPARISONS[type(test.ops[0])], level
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

    def _change_tests(self, node: Any, level: int | None) -> None:
        field = "test" if isinstance(node, ast.If) else "value"
        test = getattr(node, field) if isinstance(node, ast.If | ast.Assign | ast.Return) else None
        if test and (self.within or (self.in_helper and COUNTER.search(f"{ast.unparse(test)}:"))):
            setattr(node, field, _divided(test, self.file))
        last = node.body[-1] if isinstance(node, ast.If) and self.within else None
        if isinstance(last, ast.Break | ast.Return):
            node.test = _limited(node.test, self.file, last.lineno, None)
        elif isinstance(node, ast.While) and level is not None:
            node.test = _limited(node.test, self.file, node.lineno, level)

    def visit(self, node: ast.AST) -> Any:
        level, outer = None, (self.within, self.in_helper)
        if isinstance(node, ast.stmt):
            level = self.levels.get((node.lineno, node.end_lineno or 0))
        if isinstance(node, (*SCOPES, *LOOPS)):
            self.within = level is not None or self._holds_inner_loop(node)
            self.in_helper = isinstance(node, ast.FunctionDef) and node.name != "forward"
        if inputs.is_users(self.file):
            self._change_tests(node, level)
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
    return any(map(COUNTER.search, lines))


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

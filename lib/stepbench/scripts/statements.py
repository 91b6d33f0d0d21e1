"""Reading the loop statements on a script's stack. This needs no torch."""

import ast
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import NamedTuple

from stepbench import inputs

SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
LOOPS = ast.For, ast.While

Stack = tuple[tuple[str, int], ...]  # each frame's file and line, the innermost first


class Loop(NamedTuple):
    file: str
    first: int  # its lines
    last: int
    over_items: bool = False  # a `for`, but none that only counts, as `for _ in range(n)` does
    exits: tuple[int, ...] = ()  # the lines of each `break` and `return` in it
    tests_turn: int | None = None  # the line of an `if` that compares its variable, as `epoch > 5`

    def raised(self, error: BaseException) -> bool:
        """Whether the error came from within this loop."""
        places = traceback.walk_tb(error.__traceback__)
        lines = (line for frame, line in places if frame.f_code.co_filename == self.file)
        return any(self.first <= line <= self.last for line in lines)


def stack_of(frame: FrameType) -> Stack:
    return tuple((each.f_code.co_filename, line) for each, line in traceback.walk_stack(frame))


@cache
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


def _tests_turn(loop: ast.For | ast.While) -> int | None:
    name = ast.unparse(loop.target) if isinstance(loop, ast.For) else None
    for node in (each for each in ast.walk(loop) if isinstance(each, ast.If)):
        for test in (each for each in ast.walk(node.test) if isinstance(each, ast.Compare)):
            sides = [
                side for side in (test.left, *test.comparators) if "%" not in ast.unparse(side)
            ]
            if any(ast.unparse(each) == name for side in sides for each in ast.walk(side)):
                return node.lineno
    return None


def _only_counts(loop: ast.For) -> bool:
    calls = (each for each in ast.walk(loop.iter) if isinstance(each, ast.Call))
    return any(ast.unparse(c.func).endswith("range") and len(c.args) < 3 for c in calls)


def _describe(file: str, node: ast.For | ast.While) -> Loop:
    over_items = isinstance(node, ast.For) and not _only_counts(node)
    exits = tuple(_exits(node))
    return Loop(file, node.lineno, node.end_lineno or 0, over_items, exits, _tests_turn(node))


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


def _is_dead(test: ast.expr, loop: ast.AST, frame: FrameType) -> bool:
    """Whether a test begins with a setting that is off, as in `if limit and i > limit`."""
    is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
    first = test.values[0] if is_and else test  # type: ignore[attr-defined]
    stored = (each for each in ast.walk(loop) if isinstance(getattr(each, "ctx", 0), ast.Store))
    changing = set(map(ast.unparse, stored))
    if any(isinstance(n, ast.Call) or ast.unparse(n) in changing for n in ast.walk(first)):
        return False
    with suppress(Exception):
        return not eval(ast.unparse(first), frame.f_globals, frame.f_locals)
    return False


def takes_all(frame: FrameType, known: tuple[Loop, ...]) -> bool:
    """Whether the user's code on this stack goes to the end of the loader that it draws from.

    The `known` loops are those around the steps.
    """
    for each, line in traceback.walk_stack(frame):
        if not inputs.is_users(file := each.f_code.co_filename) or file.startswith("<"):
            continue
        if any("islice" in text or "takewhile" in text for text in linecache.getlines(file)):
            return False
        statements = _statements_at(file, line)
        own = [n for n in statements if all((file, n.lineno) != loop[:2] for loop in known)]
        for node in (n for n in own if isinstance(n, LOOPS) or n is statements[-1]):
            header = ast.unparse(node.iter if isinstance(node, ast.For) else node)
            if isinstance(node, ast.While) or re.search(r"\b(zip|next)\(", header):
                return False
            tests = (n for n in ast.walk(node) if isinstance(n, ast.If) and any(_exits(n)))
            dead = {line for n in tests if _is_dead(n.test, node, each) for line in _exits(n)}
            if isinstance(node, ast.For) and set(_exits(node)) - dead:
                return False
    return True

"""Noting which module and which line of the user's code a thread is in, as time passes.

This uses Python's trace function and no hooks, since a hook makes torch.compile compile again and
takes some modules off their fast paths.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

import torch
from greenlet import greenlet
from torch import nn
from torch._dynamo.eval_frame import skip_code

from stepbench import inputs
from stepbench.profiling import lines
from stepbench.profiling.places import Site

MODULE_CALL = nn.Module._call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
# No operator fits in a stay that is this short, so a tight loop is only noted now and then.
SHORT_S, AT_LEAST_EVERY_S = 1.5e-6, 5e-5

Line = lines.Place | None
Cells = dict[str, tuple[str, list[str]]]  # a notebook cell's title and lines, by its file name


class Tracer:
    """Follows the thread inside `following`.

    Attributes:
        stays: For each stay in one place, its start, the module's id, the line, and the number of
            Python events so far.
        engine: The start and the end of each backward pass.
        modules: The modules that were called, by their ids.
        callers: The id of the module that first called each.
    """

    def __init__(self) -> None:
        self.stays: list[tuple[float, int, Line, int]] = []
        self.engine: list[tuple[float, float]] = []
        self.modules: dict[int, nn.Module] = {}
        self.callers: dict[int, int] = {}

    @contextmanager
    def following(self, objects: list[Any]) -> Iterator[None]:
        """`objects` are all live objects, among which a paused script's frames are found."""
        users: dict[str, bool] = {}
        stack, began, stays = [0], list[float](), self.stays
        line: Line = None
        since, noted, events, module = perf_counter(), 0.0, 0, 0

        def move(to: Line) -> None:
            nonlocal line, since, noted, module
            now = perf_counter()
            if now - since > SHORT_S or now - noted > AT_LEAST_EVERY_S:
                stays.append((since, module, line, events))
                noted = now
            line, since, module = to, now, stack[-1]

        def is_users(code: CodeType) -> bool:
            if (found := users.get(file := code.co_filename)) is None:
                found = users[file] = lines.is_users(file)
            return found

        def users_line(frame: FrameType | None) -> Line:
            while frame and frame.f_trace is not on_line:
                frame = frame.f_back
            return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else None

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal events
            events += 1
            if event == "return":
                move(users_line(frame.f_back))
            elif (here := (frame.f_code.co_filename, frame.f_lineno or 0)) != line:
                move(here)
            return on_line

        def on_return(frame: FrameType, event: str, _: Any) -> Any:
            if event == "return" and frame.f_code is MODULE_CALL:
                stack.pop()
                move(line)
            elif event == "return":
                self.engine.append((began.pop(), perf_counter()))
            return on_return

        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal events
            events += 1
            if (code := frame.f_code) is MODULE_CALL:
                called = frame.f_locals["self"]
                self.modules[key := id(called)] = called
                self.callers.setdefault(key, stack[-1])
                stack.append(key)
                move(line)
            elif code is ENGINE_CALL:
                began.append(perf_counter())
            else:
                return on_line if users.get(code.co_filename, True) and is_users(code) else None
            frame.f_trace_lines = False
            return on_return

        helpers = move, is_users, lines.is_users, inputs.is_users, users_line
        for function in (on_line, on_return, on_call, *helpers):
            skip_code(function.__code__)  # torch.compile must leave them alone.
        for paused in (each for each in objects if type(each) is greenlet):
            frame = paused.gr_frame
            while frame:
                frame.f_trace = on_line if is_users(frame.f_code) else None
                frame = frame.f_back
            line = users_line(paused.gr_frame) or line
        del objects
        os.register_at_fork(after_in_child=lambda: sys.settrace(None))  # A loader starts workers.
        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            stays.append((since, module, line, events))

    def names(self, objects: list[Any]) -> dict[int, str]:
        """Name each called module as `named_modules` of its model does. A model has its class."""
        everything = [each for each in objects if issubclass(type(each), nn.Module)]
        everything = [each for each in everything if "_modules" in vars(each)]
        inner = {id(child) for each in everything for child in each.children()}
        order = {key: place for place, key in enumerate(self.modules)}
        first = {
            id(top): min(order.get(id(each), len(order)) for each in top.modules())
            for top in everything
            if id(top) not in inner
        }
        tops = [top for top in everything if first.get(id(top), len(order)) < len(order)]
        tops.sort(key=lambda top: first[id(top)])
        several = (
            sum(bool(top._modules) and any(True for _ in top.parameters()) for top in tops) > 1
        )
        found: dict[int, str] = {0: ""}
        taken = Counter[str]()
        for top in (top for top in tops if top._modules):
            taken[title := _class_of(top)] += 1
            title += f"#{taken[title]}" if taken[title] > 1 else ""
            prefixed = several or next(top.parameters(), None) is None
            for name, module in top.named_modules():
                path = [word for word in name.split(".") if word not in ("", "_orig_mod")]
                found.setdefault(
                    id(module), ".".join([title, *path] if prefixed else path) or title
                )
        for key, module in self.modules.items():  # A loss, or a module that a forward pass makes.
            found.setdefault(key, f"{found[self.callers[key]]}.{_class_of(module)}".lstrip("."))
        return found

    def sites(self, names: dict[int, str], cells: Cells) -> tuple[list[Site], list[int]]:
        """Return the distinct sites, and for each stay the position of its own."""
        distinct: dict[Site, int] = {}

        @cache
        def position(key: int, line: Line) -> int:
            site = Site()
            if key:
                kind = type(self.modules[key])
                custom = not kind.__module__.startswith("torch.")
                site = Site(names[key], _class_of(self.modules[key]), custom=custom)
            if line:
                title, source = cells.get(line[0], ("", None))
                place = f"{title}:{line[1]}" if title else inputs.name_of(line)
                site = site._replace(line=place, code=lines.code_of(line, source))
            return distinct.setdefault(site, len(distinct))

        positions = [position(key, line) for _, key, line, _ in self.stays]
        return list(distinct), positions


def _class_of(module: nn.Module) -> str:
    return type(module._modules.get("_orig_mod", module)).__name__

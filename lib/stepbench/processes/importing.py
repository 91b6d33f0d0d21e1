"""Acting on a module when it is imported."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Finder:
    """Lets `adjust` change what the other finders have found."""

    def __init__(self, adjust: Callable[[ModuleSpec], ModuleSpec | None], only: str = "") -> None:
        self.adjust, self.only = adjust, only
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self.only in ("", name):
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    return self.adjust(spec)
        return None


def after(name: str, change: Callable[[ModuleType], None]) -> None:
    """Call `change` on a module as soon as it has been imported, which may be now."""

    def adjust(spec: ModuleSpec) -> ModuleSpec:
        loader: Any = spec.loader
        plain = getattr(loader, "exec_module", None)  # It may make another change.

        def run(module: ModuleType) -> None:
            plain(module)  # type: ignore[misc]
            change(module)

        if spec.has_location:
            loader.exec_module = run
        return spec

    if module := sys.modules.get(name):
        change(module)
    else:
        Finder(adjust, name)

"""Answers failed imports from the table in `aliases`. The hook in `p2pimg/__init__.py` is the only caller."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from p2pimg.compat.aliases import MOVED

__all__ = ["moved_attribute", "moved_module"]


def moved_module(path: str) -> ModuleSpec | None:
    """How to import a module that is no longer on disk, or None if the table does not know it."""
    if path in MOVED or _moved_names(path):
        return ModuleSpec(path, _MovedModuleLoader())
    return None


def moved_attribute(module: ModuleType, name: str) -> object:
    """The value of a name that `module` no longer has. Raises AttributeError if the table lacks it too."""
    path = module.__name__
    if name == "__all__":
        # `from module import *` asks for this, and must get the moved names too.
        if path in MOVED or _moved_names(path):
            return sorted(_public(module) | _values(path).keys())
    elif name in _moved_names(path):
        return _moved_value(path, name)
    elif moved_module(f"{path}.{name}"):
        return import_module(f"{path}.{name}")
    else:
        for place in _places(path):
            if hasattr(new := import_module(place), name):
                return getattr(new, name)
    raise AttributeError(f"module {path!r} has no attribute {name!r}")


class _MovedModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        places = _places(path)
        if len(places) == 1 and not _moved_names(path):
            # The import statement returns whatever is in sys.modules once the loader has finished.
            sys.modules[path] = import_module(places[0])
        else:
            vars(module).update(_values(path))
            vars(module)["__getattr__"] = lambda name: moved_attribute(module, name)


def _places(key: str) -> tuple[str, ...]:
    row = MOVED.get(key, ())
    return (row,) if isinstance(row, str) else row


def _moved_names(path: str) -> list[str]:
    """The names of a module that have rows of their own."""
    return [key.removeprefix(f"{path}:") for key in MOVED if key.startswith(f"{path}:")]


def _moved_value(path: str, name: str) -> object:
    new_path, _, new_name = _places(f"{path}:{name}")[0].partition(":")
    return getattr(import_module(new_path), new_name or name)


def _public(module: ModuleType) -> set[str]:
    return {name for name in vars(module) if not name.startswith("_")}


def _values(path: str) -> dict[str, object]:
    """Everything that the table offers under an old module's path."""
    values: dict[str, object] = {}
    for new in map(import_module, reversed(_places(path))):
        values |= {name: getattr(new, name) for name in _public(new)}
    return values | {name: _moved_value(path, name) for name in _moved_names(path)}

"""Peer-to-peer container image distribution.

Importing this package installs an import hook that keeps released names working after they have moved. The
hook does nothing until the lookup of a p2pimg module, or of a name in one, has failed. Only then does it load
the table in `p2pimg.compat.aliases`, so a program that uses today's names never imports `p2pimg.compat`.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

__version__ = "0.2.0"


def _missing_attribute(module: ModuleType, name: str) -> object:
    """The `__getattr__` of every p2pimg module. Python calls it for names that the module does not have."""
    # Python itself asks for names such as `__path__`, and for a submodule before it has imported it.
    private = name.startswith("_") and name != "__all__"
    if private or PathFinder.find_spec(f"{module.__name__}.{name}", vars(module).get("__path__", [])):
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    from p2pimg.compat import lookup

    return lookup.moved_attribute(module, name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_missing_attribute, module)
        super().exec_module(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("p2pimg."):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        # A package that has moved can leave a folder of bytecode behind, which has no `origin`.
        if (spec is not None and spec.origin) or name.startswith("p2pimg.compat"):
            return spec

        from p2pimg.compat import lookup

        return lookup.moved_module(name) or spec


sys.meta_path.insert(0, _Finder())

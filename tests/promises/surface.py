"""Describes what a program can use of whichever `p2pimg` is on the path, as JSON.

It is run as a script, once on the release and once on today's code. Without input it describes every public
name in the source. Given a JSON list of names on its standard input, it describes those that it can find.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import msgspec.inspect
import typer

import p2pimg

ROOT = Path(p2pimg.__file__).parent
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def product_modules():
    for file in sorted(ROOT.rglob("*.py")):
        parts = file.relative_to(ROOT.parent).with_suffix("").parts
        if parts[-1] != "__main__" and "compat" not in parts:
            yield ".".join(parts).removesuffix(".__init__")


@functools.cache
def syntax(module):
    return ast.parse(Path(importlib.import_module(module).__file__).read_text())


def defined(body):
    """The names that these statements bind, apart from imports, each with its statement."""
    for statement in body:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            yield statement.name, statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for node in ast.walk(ast.Tuple(targets)):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id, statement


def members(definition):
    """A class's methods and fields, and the attributes that its methods set on `self`."""
    names = {name for name, _ in defined(definition.body)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return names


def public_names():
    for module in product_modules():
        yield module
        for name, statement in defined(syntax(module).body):
            if name.startswith("_") or name == "log":
                continue
            yield f"{module}:{name}"
            for member in sorted(members(statement)) if isinstance(statement, ast.ClassDef) else ():
                protocol = member.endswith("__") and member not in ("__init__", "__post_init__", "__slots__")
                if protocol or not member.startswith("_"):
                    yield f"{module}:{name}.{member}"


def has_member(kind, member):
    for base in kind.__mro__:
        if base.__module__.startswith("p2pimg"):
            definition = dict(defined(syntax(base.__module__).body)).get(base.__name__)
            if isinstance(definition, ast.ClassDef) and member in members(definition):
                return True
    return False


def describe_value(value):
    """For anything that can be called: how it is called."""
    if not callable(value):
        return {}
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # a class whose constructor is built in
        return {}
    return {
        "async": inspect.iscoroutinefunction(value),
        "parameters": [[one.name, one.kind.name, one.default is not one.empty] for one in parameters],
    }


def describe(name):
    """None if it does not exist."""
    module, _, path = name.partition(":")
    outer, _, member = path.partition(".")
    try:
        value = importlib.import_module(module)
        value = getattr(value, outer) if outer else value
    except (ImportError, AttributeError):
        return None
    if not member:
        return describe_value(value)
    if hasattr(value, member):
        return describe_value(getattr(value, member))
    return {} if inspect.isclass(value) and has_member(value, member) else None


def fields_on_the_wire(kind, path):
    """Each field of a message, however deep, as (path, required). One that goes by position has its index."""
    if hasattr(kind, "fields"):
        by_position = getattr(kind, "array_like", isinstance(kind, msgspec.inspect.NamedTupleType))
        for index, field in enumerate(kind.fields):
            inner = f"{path}[{index}]" if by_position else path
            inner += f".{field.encode_name}"
            yield inner, field.required
            yield from fields_on_the_wire(field.type, inner)
    for holder in ("item_type", "value_type", "item_types", "types"):
        held = getattr(kind, holder, ())
        for inner in held if isinstance(held, tuple) else [held]:
            yield from fields_on_the_wire(inner, path)


def calls():
    from p2pimg.cluster import wire

    for module in product_modules():
        importlib.import_module(module)
    return {
        call.__name__: {
            **dict(fields_on_the_wire(msgspec.inspect.type_info(call), "call")),
            **dict(fields_on_the_wire(msgspec.inspect.type_info(wire.answer_type(call)), "answer")),
        }
        for call in wire.Call.__subclasses__()
    }


def flags_of(command, words):
    yield words
    for position, argument in enumerate(one for one in command.params if one.param_type_name == "argument"):
        yield f"{words} argument {position + 1}{'...' if argument.nargs < 0 else ''}"
    for option in command.params:
        yield from (f"{words} {flag}" for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-")
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags_of(inner, f"{words} {name}")


def command_line():
    from p2pimg.cli.main import COMMANDS

    for name, (module, _) in COMMANDS.items():
        app = importlib.import_module(f"p2pimg.cli.{module}").app
        if isinstance(app, typer.Typer):
            yield from flags_of(typer.main.get_command(app), name)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
            app(args=["--help"], prog_name=name)
        yield from (f"{name} {flag}" for flag in re.findall(r"^  (--[\w-]+)", usage.getvalue(), re.MULTILINE))


if __name__ == "__main__":
    # The calls come first, before an old name can bring in classes that the daemon does not use.
    surface = {"root": str(ROOT), "calls": calls(), "command line": list(command_line())}
    names = json.loads(sys.stdin.read() or "null") or list(public_names())
    print(json.dumps({**surface, "names": {name: describe(name) for name in names}}))

"""Each kind of row in the alias table works, and nothing but an old name loads the table."""

import subprocess
import sys
from importlib import import_module

import pytest

import p2pimg
from p2pimg.compat.aliases import MOVED
from p2pimg.oci import digest, quantity, reference


@pytest.fixture
def add_row(monkeypatch):
    yield lambda old, new: monkeypatch.setitem(MOVED, old, new)
    sys.modules.pop("p2pimg.oci.old", None)
    vars(p2pimg.oci).pop("old", None)


def test_a_moved_module_is_the_same_object(add_row):
    add_row("p2pimg.oci.old", "p2pimg.oci.digest")
    from p2pimg.oci import old

    assert old is digest is import_module("p2pimg.oci.old")
    assert digest.__spec__.name == "p2pimg.oci.digest"


def test_a_split_module_has_the_names_of_its_parts_and_its_renamed_ones(add_row):
    add_row("p2pimg.oci.old", ("p2pimg.oci.digest", "p2pimg.oci.reference"))
    add_row("p2pimg.oci.old:Hash", "p2pimg.oci.digest:Digest")
    from p2pimg.oci.old import Digest, Hash, Reference

    assert (Digest, Hash, Reference) == (digest.Digest, digest.Digest, reference.Reference)


def test_a_name_can_leave_a_module_that_stays(add_row):
    add_row("p2pimg.oci.quantity:Digest", "p2pimg.oci.digest")
    from p2pimg.oci.quantity import Digest

    assert Digest is digest.Digest
    everything = {}
    exec("from p2pimg.oci.quantity import *", everything)
    assert everything.keys() > {"Digest", *(name for name in vars(quantity) if not name.startswith("_"))}


def test_a_module_can_become_a_package(add_row):
    add_row("p2pimg.oci", ("p2pimg.oci.digest", "p2pimg.oci.reference"))
    from p2pimg.oci import Reference

    assert Reference is reference.Reference


def test_unknown_names_fail_as_usual():
    with pytest.raises(ModuleNotFoundError, match=r"p2pimg\.oci\.nothing"):
        import_module("p2pimg.oci.nothing")
    with pytest.raises(AttributeError, match=r"'p2pimg\.oci\.digest' has no attribute 'nothing'"):
        _ = digest.nothing


def test_every_row_leads_somewhere():
    for old in MOVED:
        path, _, name = old.partition(":")
        assert hasattr(import_module(path), name or "__name__"), old


def test_the_product_loads_nothing_from_compat():
    program = """
import importlib, pathlib, sys, p2pimg
root = pathlib.Path(p2pimg.__file__).parent
for file in sorted(root.rglob("*.py")):
    parts = file.relative_to(root).with_suffix("").parts
    if parts[0] != "compat" and not parts[-1].startswith("__"):
        importlib.import_module(".".join(["p2pimg", *parts]))
        assert "p2pimg.compat" not in sys.modules, f"{file}, or what it imports, uses a name that has moved"
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr

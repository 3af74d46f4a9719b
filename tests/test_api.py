"""The public names change only on purpose, and their docstrings agree with their signatures.

After adding a name, run this file to rewrite public_names.txt. Removing one breaks programs, so
it also needs an entry in CHANGELOG.md.
"""

import inspect
import re
import typing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import bmdp_fast as bf

PINNED = Path(__file__).with_name("public_names.txt")
SB3 = "integrations.sb3"  # It needs torch, which `make test` does not install.


def is_ours(value):
    return getattr(value, "__module__", "").startswith("bmdp_fast")


def listed(value, section):
    entries = NumpyDocString(inspect.getdoc(value) or "")[section]
    return [word.strip(" *") for each in entries for word in (each.name or each.type).split(",")]


def members(cls):
    """Return the public methods, properties, fields and attributes that we gave a class."""
    own = [base for base in cls.__mro__ if is_ours(base)]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    names |= set(listed(cls, "Attributes"))
    # scikit-learn writes the methods for routing metadata into its subclasses.
    return sorted(name for name in names if not re.fullmatch(r"_.*|set_\w+_request", name))


def public_objects():
    """Return what users can reach by name, with the classes of the results that they get."""
    found = {}

    def visit(name, value):
        if inspect.ismodule(value):
            for member in value.__all__:
                # A module that a sub-package declares is for the other folders.
                if not inspect.ismodule(getattr(value, member, value)):
                    visit(f"{name}.{member}", getattr(value, member))
        elif name not in found:
            found[name] = value
            for member in members(value) if inspect.isclass(value) else []:
                visit(f"{name}.{member}", getattr(value, member, None))
            returned = getattr(value, "__annotations__", {}).get("return")
            for result in typing.get_args(returned) or [returned]:
                if inspect.isclass(result) and is_ours(result):
                    results.append(result)

    results = []
    for name in bf.__all__:
        visit(name, getattr(bf, name))
    for name in import_module("bmdp_fast.integrations").__all__:
        if name != "sb3" or find_spec("stable_baselines3"):
            visit(f"integrations.{name}", import_module(f"bmdp_fast.integrations.{name}"))
    for result in results:
        if not any(result is value for value in found.values()):
            visit(result.__name__, result)
    return found


PUBLIC = public_objects()


def test_the_public_names_are_the_pinned_ones():
    pinned = set(PINNED.read_text("utf-8").split())
    if not find_spec("stable_baselines3"):
        pinned = {name for name in pinned if not name.startswith(SB3)}
    assert PUBLIC.keys() == pinned


def disagreements(name, value):
    text = inspect.getdoc(value) or ""
    taken = inspect.signature(value).parameters.values()
    taken = [each for each in taken if each.name != "self" and not each.name.startswith("_")]
    names = listed(value, "Parameters")
    if not text:
        yield f"{name} has no docstring"
    elif names and sorted(names) != sorted(each.name for each in taken):
        yield f"{name} lists or takes, but not both: {set(names) ^ {each.name for each in taken}}"
    elif not names:
        # A short docstring needs no list, but must name each option. y is scikit-learn's dummy.
        for each in taken:
            optional = each.default is not each.empty and each.name != "y"
            if optional and not re.search(rf"\b{each.name}\b", text):
                yield f"{name} does not mention {each.name}"


def is_a_hook(name):
    """Tell whether a method stands in for one of another library, which then documents it."""
    owner, _, method = name.rpartition(".")
    bases = getattr(PUBLIC.get(owner), "__mro__", [])
    return any(method in vars(base) for base in bases if not is_ours(base))


def test_docstrings_agree_with_signatures():
    faults = [
        fault
        for name, value in PUBLIC.items()
        if inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, Warning))
        if callable(value) and not is_a_hook(name)
        for fault in disagreements(name, value)
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("text", ["", "Add.", "Add.\n\nParameters\n----------\na, old : int\n"])
def test_a_stale_docstring_is_caught(text):
    def add(a, new=1): ...

    add.__doc__ = text
    assert list(disagreements("add", add))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}\n" for name in sorted(PUBLIC)), "utf-8")

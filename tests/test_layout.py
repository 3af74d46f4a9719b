"""Imports run downward through the folders, and no modules import one another in a circle."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import bmdp_fast as bf

PACKAGE = Path(bf.__file__).parent
LAYERS = [
    {"_kernels"},
    {"_support"},
    {"linalg"},
    {"tables"},
    {"data"},
    {"io"},
    {"models"},
    {"decoding", "completion", "encoding", "planning", "theory"},
    {"shaping"},
    {"learning"},
    {"persistence"},
    {"integrations", "plotting"},
    {"experiments"},
    {"cli"},
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.glob("*/**/*.py")
}


def imported(module):
    """Return the package's modules that one imports at run time, inside functions too."""
    names = set()
    source = MODULES[module].read_text(encoding="utf-8")
    source = re.sub(r"^if TYPE_CHECKING:\n( .*\n)+", "if True: pass\n", source, flags=re.M)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    names = {name.removeprefix("bmdp_fast.") for name in names if name.startswith("bmdp_fast.")}
    names = {name if name in MODULES else f"{name}.__init__" for name in names} & MODULES.keys()
    return {name for name in names if name != f"{module.rpartition('.')[0]}.__init__"}


def test_imports_run_downward():
    height = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for module in MODULES:
        for other in imported(module):
            own, theirs = module.split(".")[0], other.split(".")[0]
            assert own == theirs or height[theirs] < height[own], f"{module} imports {other}"


def test_no_modules_import_one_another_in_a_circle():
    graph = {module: imported(module) for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_module_reads_another_module_s_private_attributes():
    """Storage is the exception, since it records objects whole."""
    trees = {name: ast.parse(path.read_text("utf-8")) for name, path in MODULES.items()}
    # NamedTuple's methods, the constructor's side of Frozen, and other libraries' hooks.
    shared = {"_replace", "_asdict", "_make", "_fields", "_set", "_cache", "_get_samples"}
    for module, tree in trees.items():
        nodes = list(ast.walk(tree))
        uses = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and node.simple}
        own |= {node.attr for node in uses if getattr(node.value, "id", "") == "self"}
        private = {node.attr for node in uses if re.match("_[a-z]", node.attr)} - own - shared
        assert not private or module.startswith("persistence."), f"{module} reads {private}"

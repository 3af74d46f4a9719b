"""The package keeps to its layout. Imports count wherever they stand, type-only ones included."""

import ast
import re
from collections import defaultdict, namedtuple
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import bmdp_fast as bf

# A folder imports only from the rows under its own. Commands use the public names, as users do.
ROWS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"experiments"},
    {"integrations", "plotting"},
    {"persistence"},
    {"learning"},
    {"shaping", "evaluation"},
    {"decoding", "completion", "encoding", "planning", "theory"},
    {"models", "regression"},
    {"io"},
    {"data"},
    {"tables"},
    {"linalg"},
    {"_support"},
    {"_kernels"},
]
MAX_MODULES = 15  # Beside its map. A longer folder is no longer taken in at a glance.
NAMED_TUPLE = set(
    dir(namedtuple("Any", []))
)  # _replace and its kin are public, underscore and all.


class Package:
    """Sources by their path. A module is a tuple of names, and a folder's map ends in __init__."""

    def __init__(self, sources):
        self.trees = {
            Path(path).with_suffix("").parts: ast.parse(text) for path, text in sources.items()
        }
        self.nodes = {module: list(ast.walk(tree)) for module, tree in self.trees.items()}
        self.folders = {module[:-1] for module in self.trees} - {()}
        self.imports = {module: list(self._imports(module)) for module in self.trees}

    def _imports(self, module):
        """Yield the path of each thing imported, and the module that holds it."""
        for node in self.nodes[module]:
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{dotted(module)} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    top, *path = f"{prefix}{alias.name}".split(".")
                    if top == "bmdp_fast" and path != ["__version__"]:
                        homes = [path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]]
                        yield tuple(path), next(h for h in map(tuple, homes) if h in self.trees)

    def contents(self, folder):
        inside = [module for module in self.trees if module[: len(folder)] == folder]
        return {module[len(folder)] for module in inside} - {"__init__"}

    def declared(self, folder):
        for node in self.nodes.get((*folder, "__init__"), []):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                return ast.literal_eval(node.value)
        return None


def dotted(path):
    return ".".join(path)


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None


def upward_imports(package):
    depth = {name: index for index, row in enumerate(ROWS) for name in row}
    for module, imports in package.imports.items():
        for _, other in imports:
            if module[0] != other[0] and depth[other[0]] <= depth[module[0]]:
                yield f"{dotted(module)} imports {dotted(other)}"


def circles(package):
    graph = {module: {other for _, other in found} for module, found in package.imports.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield " imports ".join(map(dotted, reversed(error.args[1])))


def faulty_maps(package):
    for folder in package.folders:
        tree = package.trees.get((*folder, "__init__"), ast.parse(""))
        named = re.findall(r"`(\w+)/?`", ast.get_docstring(tree) or "")
        for name in package.contents(folder) - set(named):
            yield f"the map of {dotted(folder)} does not name {name}"
        if (declared := package.declared(folder)) is None:
            yield f"the map of {dotted(folder)} has no __all__"
        bound = {getattr(node, "name", None) for node in ast.walk(tree)}
        for name in set(declared or []) - package.contents(folder) - bound:
            yield f"the map of {dotted(folder)} declares {name}, which is not there"


def undeclared_imports(package):
    """Storage records objects whole, so it needs the classes of their parts too."""
    for module, imports in package.imports.items():
        for path, _ in imports if module[0] != "persistence" else []:
            for folder, name in ((path[:at], path[at]) for at in range(1, len(path))):
                entered = folder in package.folders and module[: len(folder)] != folder
                if entered and name not in (package.declared(folder) or []):
                    yield f"{dotted(module)} imports {dotted(folder)}.{name}, not in __all__"


def defined_names(nodes):
    """Return the functions, classes and fields among `nodes`, and what is assigned to self."""
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def private_reaches(package):
    """A module may use its own private names, and those that its classes inherit."""
    defined = {module: defined_names(nodes) for module, nodes in package.nodes.items()}
    ours, classes = set().union(*defined.values()) - NAMED_TUPLE, defaultdict(list)
    for nodes in package.nodes.values():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                classes[node.name].append(node)

    def inherited(node):
        bases = [base for name in node.bases for base in classes[ast.unparse(name)]]
        bases = [base for base in bases if base is not node]
        return {name for base in bases for name in defined_names(ast.walk(base)) | inherited(base)}

    for module, nodes in package.nodes.items():
        if module[0] == "persistence":  # It records objects whole.
            continue
        own = defined[module].union(*(inherited(n) for n in nodes if isinstance(n, ast.ClassDef)))
        used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        # getattr, attrgetter and vars take the name as text.
        texts = [text for node in nodes if isinstance(node, ast.Call) for text in node.args]
        texts += [node.slice for node in nodes if isinstance(node, ast.Subscript)]
        used |= {str(text.value) for text in texts if isinstance(text, ast.Constant)}
        imported = {path[-1] for path, home in package.imports[module] if path[:-1] == home}
        for name in filter(is_private, (used & ours) - own | imported):
            yield f"{dotted(module)} reaches {name}"
        for node in package.trees[module].body:
            match node:
                case ast.Assign(targets=[alias], value=value) | ast.AnnAssign(alias, value=value):
                    name = getattr(value, "attr", getattr(value, "id", ""))
                    if is_private(name) and not is_private(ast.unparse(alias)):
                        yield f"{dotted(module)} lets {name} out as {ast.unparse(alias)}"


def crowded_folders(package):
    """Kernels stay in one flat folder, which is how their cache finds their helpers."""
    for folder in package.folders - {("_kernels",)}:
        if (size := sum(module[:-1] == folder for module in package.trees) - 1) > MAX_MODULES:
            yield f"{dotted(folder)} has {size} modules"


RULES = [upward_imports, circles, faulty_maps, undeclared_imports, private_reaches, crowded_folders]


@pytest.fixture(scope="module")
def package():
    root = Path(bf.__file__).parent
    return Package({path.relative_to(root): path.read_text("utf-8") for path in root.rglob("*.py")})


@pytest.mark.parametrize("rule", RULES)
def test_the_package_keeps_the_rule(rule, package):
    faults = sorted(set(rule(package)))
    assert not faults, "\n".join(faults)


SOUND = {
    "data/__init__.py": '"""`logs` and `inner`."""\n__all__ = ["logs"]',
    "data/logs.py": "class Log:\n    def _check(self): ...",
    "data/inner.py": "from bmdp_fast.data.logs import Log",
    "io/__init__.py": '"""`readers`."""\n__all__ = []',
    "io/readers.py": "from bmdp_fast.data import logs",
}


@pytest.mark.parametrize(
    ("rule", "additions"),
    [
        (upward_imports, {"data/inner.py": "def read():\n    import bmdp_fast.io"}),
        (circles, {"data/logs.py": "if TYPE_CHECKING:\n    from bmdp_fast.data.inner import Log"}),
        (faulty_maps, {"data/new.py": ""}),
        (faulty_maps, {"io/formats/__init__.py": "__all__ = ['gone']"}),
        (undeclared_imports, {"io/readers.py": "from bmdp_fast.data.inner import Log"}),
        (private_reaches, {"io/readers.py": "logs.Log()._check()"}),
        (private_reaches, {"io/readers.py": "getattr(logs.Log(), '_check')"}),
        (private_reaches, {"io/readers.py": "from bmdp_fast.data.logs import _helper"}),
        (private_reaches, {"data/logs.py": "check = Log._check"}),
        (crowded_folders, {f"io/part_{index}.py": "" for index in range(MAX_MODULES)}),
    ],
)
def test_each_rule_catches_a_breach(rule, additions):
    assert not list(rule(Package(SOUND)))
    broken = SOUND | {path: f"{SOUND.get(path, '')}\n{text}" for path, text in additions.items()}
    assert list(rule(Package(broken)))

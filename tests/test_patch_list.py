"""Every change to another package is in `_patching`'s list. The first test runs this file as a script."""

import ast
import collections
import inspect
import json
import re
import sys
import types
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python/torch_anygpu"

# What PyTorch changes itself when it is given a device's name, a library, a builtin or a loader.
REGISTERED = re.compile(
    r"\.(DeviceType|ProfilerActivity)\.|^torch\.ops\."
    r"|\._(privateuse1_backend_name|builtin_table|package_registry)$"
)


def owners():
    """Other packages' modules, and the classes that they define."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "multiprocessing") and isinstance(module, types.ModuleType):
            yield name, module
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type) and value.__module__.startswith(("torch", "multi")):
                    yield f"{name}.{key}", value


def snapshot():
    found = {}
    for path, owner in owners():
        if id(owner) not in found:
            values = dict(vars(owner))
            tables = {key: contents(x) for key, x in values.items() if type(x) in (dict, list, set)}
            found[id(owner)] = path, owner, values, tables
    return found.values()


def contents(table):
    """Two levels deep, as in a dict of lists."""
    items = table.items() if type(table) is dict else ((None, x) for x in table)
    return [(id(key), id(x), len(x) if type(x) in (dict, list, set) else 0) for key, x in items]


def unlisted_changes(before, patches):
    places = [(patch, *patch.find()) for patch in patches if patch.state == "applied"]
    put = {(name, id(inspect.getattr_static(owner, name))) for _, owner, name in places}
    extended = {id(getattr(owner, name)) for patch, owner, name in places if patch.kind == "extends"}
    for path, owner, values, tables in before:
        for key, value in list(vars(owner).items()):
            is_new_name = key not in values
            if is_new_name and (isinstance(value, types.ModuleType) or "anygpu" in key or "__" in key):
                continue  # an import, a method that PyTorch makes for the device, or Python's own cache
            if is_new_name or value is not values[key]:
                if (key, id(value)) not in put:
                    yield f"{path}.{key}"
            elif key in tables and tables[key] != contents(value) and id(value) not in extended:
                yield f"{path}.{key}"


def enable_and_compare():
    import torch._dynamo

    before = snapshot()
    import torch_anygpu
    from torch_anygpu._patching import PATCHES

    torch_anygpu.enable(as_cuda=True)
    torch.nn.Module.float = lambda module: module
    torch.distributed.Backend.backend_list.append("planted")
    return sorted(unlisted_changes(before, PATCHES))


def test_enabling_changes_nothing_that_is_not_listed(run_python):
    changed = json.loads(run_python(__file__, TORCH_DEVICE_BACKEND_AUTOLOAD="0").stdout)
    planted = {"Module.float", "Backend.backend_list"}
    assert {".".join(path.split(".")[-2:]) for path in changed if not REGISTERED.search(path)} == planted


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if not isinstance(node, ast.Call):
            node = node.value
        else:
            node = node.args[0] if ast.unparse(node.func) in ("vars", "getattr") else node.func
    return getattr(node, "id", None)


def assignments_to_imports(source):
    """The lines that change what was imported from another package, or could by way of `mock`."""
    nodes, foreign, lines = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if path.startswith("unittest"):
                    lines.append(node.lineno)
                if not path.startswith(("torch_anygpu", "os", "sys")):  # which hold the process's own state
                    foreign.add(alias.asname or alias.name.partition(".")[0])
    for node in nodes:
        is_target = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        is_setattr = isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr")
        if (is_target and root_of(node) in foreign) or (is_setattr and root_of(node.args[0]) in foreign):
            lines.append(node.lineno)
    return sorted(lines)


def test_no_file_assigns_to_another_package():
    """This reaches the integrations and the exporter, which the comparison above does not run."""
    planted = (
        "import a.b\nfrom unittest import mock\na.b.c = 1\nvars(a)['b'] = 1\nsetattr(a, 'b', 1)\nx.y = 1"
    )
    assert assignments_to_imports(planted) == [2, 3, 4, 5]
    found = {str(file): assignments_to_imports(file.read_text()) for file in PACKAGE.rglob("*.py")}
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_info_lists_the_places_that_the_manual_does(run_python):
    done = run_python("-m", "torch_anygpu", "info", "--patches")
    rows = [
        re.fullmatch(r"(\S+) [a-z ]+ (\S+) \((\w+)\)", line).groups() for line in done.stdout.splitlines()
    ]
    assert {state for *_, state in rows} == {"applied", "waiting"} and "knows it" not in done.stderr
    assert ("_integrations/peft.py", "peft.utils.other.infer_device", "waiting") in rows
    listed = collections.defaultdict(set)
    for file, place, _ in rows:
        if place.startswith(("torch.", "multiprocessing.")) and not file.startswith("_as_cuda/"):
            listed[file].add(re.search(r"(\b_?[A-Z]\w*\.)?\w+$", place)[0])
    section = (
        (ROOT / "docs/architecture.md").read_text().partition("\n## Integrations")[2].partition("\n## ")[0]
    )
    table = re.findall(r"^\| `(\S+\.py)` \| (.*?) \|", section, re.MULTILINE)
    assert {file: set(re.findall("`(.*?)`", places)) for file, places in table} == listed


if __name__ == "__main__":
    print(json.dumps(enable_and_compare()))

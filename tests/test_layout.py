import ast
import collections
import graphlib
from pathlib import Path

import grimp

import pmetal


def test_no_modules_import_one_another_in_a_circle():
    graph = grimp.build_graph("pmetal", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_class_name_is_used_twice():
    trees = [ast.parse(path.read_bytes()) for path in Path(pmetal.__file__).parent.rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []

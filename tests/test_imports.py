"""import-linter holds the order of the layers. This holds the order inside each of them."""

import graphlib
from pathlib import Path

import grimp

import acccheck


def test_no_module_is_in_an_import_cycle_even_by_a_lazy_or_type_only_import():
    graph = grimp.build_graph("acccheck", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_few_modules_lie_loose():
    assert len(list(Path(acccheck.__file__).parent.glob("*.py"))) <= 10

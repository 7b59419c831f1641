"""Fails if files of a package import each other in a circle.

Imports inside functions and under TYPE_CHECKING count too. import-linter's acyclic_siblings will
not do: it compares whole folders, and misses a circle through an __init__.py.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph(sys.argv[1], cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit(f"These files import each other in a circle: {' -> '.join(reversed(error.args[1]))}")

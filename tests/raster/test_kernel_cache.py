"""Invalidation of numba's disk cache."""

import ast
import shutil
import subprocess
import sys
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import splatent_core
from splatent_core.raster.cpu import jit

CORE_DIRECTORY = Path(splatent_core.__file__).parent
KERNEL_SOURCE = """
from ..raster.cpu.jit import compile_kernel
from ..raster.cpu.shared import SHARED
from ..raster.reference.constants import INDIRECT
from .sibling import SIBLING


@compile_kernel
def sum_constants():
    return SHARED + INDIRECT + SIBLING
"""


@pytest.fixture
def package_directory(tmp_path):
    """A package with the real `jit` module, and one kernel outside `raster/cpu` that inlines three constants."""
    directory = tmp_path / "outer/package"
    sources = {
        "demo/kernels.py": KERNEL_SOURCE,
        "demo/sibling.py": "SIBLING = 1\n",
        "gaussians.py": "INDIRECT = 1\n",
        "raster/cpu/shared.py": "SHARED = 1\n",
        "raster/reference/constants.py": "from ...gaussians import INDIRECT\n",
    }
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    shutil.copy(jit.__file__, directory / "raster/cpu")
    return directory


def run_kernel(package_directory, package_name="package"):
    """The kernel's result and its number of cache hits, in a new process."""
    code = f"from {package_name}.demo.kernels import sum_constants as f; print(f(), f.stats.cache_hits.total())"
    import_root = package_directory.parents[package_name.count(".")]
    return tuple(map(int, subprocess.check_output([sys.executable, "-B", "-c", code], cwd=import_root).split()))


@pytest.mark.slow
def test_changing_an_inlined_constant_invalidates_the_cache(package_directory):
    assert [run_kernel(package_directory) for _ in range(2)] == [(3, 0), (3, 1)]
    for expected, name in enumerate(("gaussians.py", "raster/cpu/shared.py", "demo/sibling.py"), 4):
        path = package_directory / name
        path.write_text(path.read_text().replace("1", "2"))
        assert run_kernel(package_directory) == (expected, 0), name


@pytest.mark.slow
def test_each_module_name_has_its_own_cache_entry(package_directory):
    results = [run_kernel(package_directory, name) for name in ("package", "outer.package") * 2]
    assert results == [(3, 0), (3, 0), (3, 1), (3, 1)]


def iter_imports(path):
    """The source file, name and value of everything that a module imports from this package."""
    package_name = ".".join(path.parent.relative_to(CORE_DIRECTORY.parent).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = import_module(resolve_name("." * node.level + (node.module or ""), package_name))
            for alias in node.names:
                yield Path(module.__file__), alias.name, getattr(module, alias.name, None)


def test_kernels_import_constants_and_compiled_functions_only_from_hashed_files():
    paths = [path for path in CORE_DIRECTORY.rglob("*.py") if b".jit import " in path.read_bytes()]
    assert paths
    for path in paths:
        hashed_sources = jit.list_hashed_sources(path.parent)
        for source, name, value in iter_imports(path):
            if name.isupper() or hasattr(value, "py_func"):
                assert source in hashed_sources, f"{path.name} imports {name} from {source}"

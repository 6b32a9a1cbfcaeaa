"""Check that requirements.txt installs from wheels on every kind of machine, and upgrades nothing that ComfyUI has.

It uses the uv that run.py installs, and takes a ComfyUI checkout as its argument. For each machine, it resolves the
newest versions of the libraries that we share with ComfyUI, and then our requirements with those held fixed.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
_UV = runpy.run_path(str(ROOT / "run.py"))["UV"]
_PYTHON_VERSIONS = ("3.12", "3.13", "3.14", "3.15")
_SHARED_PACKAGES = {"av", "numpy", "pillow", "scipy", "torch", "torchvision", "tqdm"}
"""What our requirements depend on."""
_MACHINES = {
    "Windows x86": ("x86_64-pc-windows-msvc", "win32", "AMD64", ""),
    "Windows ARM": ("aarch64-pc-windows-msvc", "win32", "ARM64", ""),
    "Linux x86": ("x86_64-manylinux_2_28", "linux", "x86_64", ""),
    "Linux ARM": ("aarch64-manylinux_2_34", "linux", "aarch64", ""),
    "macOS 14 ARM": ("aarch64-apple-darwin", "darwin", "arm64", "Darwin Kernel Version 23.6.0"),
    "macOS 13 ARM": ("aarch64-apple-darwin", "darwin", "arm64", "Darwin Kernel Version 22.6.0"),
    "macOS 14 x86": ("x86_64-apple-darwin", "darwin", "x86_64", "Darwin Kernel Version 23.6.0"),
}
_MACHINES_WITHOUT_PYPI_TORCH = ("Windows ARM", "macOS 14 x86")
"""PyPI has no recent torch for these."""


def read_requirements(file: Path) -> list[Requirement]:
    lines = (line.partition("#")[0].strip() for line in file.read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def resolve_versions(requirements: list[str], machine: str, python: str) -> dict[str, str] | None:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "in.txt").write_text("\n".join(requirements))
        Path(directory, "excludes.txt").write_text("torch\ntorchvision" * (machine in _MACHINES_WITHOUT_PYPI_TORCH))
        command = [_UV, "pip", "compile", "in.txt", "--excludes=excludes.txt", "--only-binary=:all:", "--quiet"]
        command += [f"--python-platform={_MACHINES[machine][0]}", f"--python-version={python}"]
        command += ["--prerelease=disallow", "--no-header", "--no-annotate"]
        environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "13.0" if "13" in machine else "14.0"}
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    return None if result.returncode else dict(line.split("==") for line in result.stdout.split())


def check_machine(comfyui: Path, machine: str, python: str) -> str:
    markers = dict(zip(("sys_platform", "platform_machine", "platform_version"), _MACHINES[machine][1:], strict=True))
    markers["python_version"] = python
    shared = [
        str(requirement)
        for requirement in read_requirements(comfyui / "requirements.txt")
        if requirement.name.lower() in _SHARED_PACKAGES
    ]
    added = [
        f"{requirement.name}{requirement.specifier}"
        for requirement in read_requirements(ROOT / "requirements.txt")
        if not requirement.marker or requirement.marker.evaluate(markers)
    ]
    if (before := resolve_versions(shared, machine, python)) is None:
        return "ComfyUI itself has no wheels"
    if after := resolve_versions([*added, *map("==".join, before.items())], machine, python):
        return "adds " + ", ".join(f"{name} {version}" for name, version in after.items() if name not in before)
    if after := resolve_versions([*added, *shared], machine, python):
        changed = (name for name in before if after.get(name, before[name]) != before[name])
        return "changes " + ", ".join(f"{name} {before[name]} to {after[name]}" for name in changed)
    return "FAILS"


if __name__ == "__main__":
    for machine, python in product(_MACHINES, _PYTHON_VERSIONS):
        print(f"{machine}, Python {python}: {check_machine(Path(sys.argv[1]), machine, python)}", flush=True)

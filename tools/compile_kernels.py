"""Compile every Warp kernel for one GPU architecture. This needs no GPU, no driver and no CUDA toolkit."""

from argparse import ArgumentParser
from pathlib import Path

import warp as wp

from splatent_core.raster.cuda.backend import MODULES

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, help="a compute capability, such as 89 for sm_89")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    for module in MODULES:
        wp.compile_aot_module(module, arch=arguments.architecture, module_dir=arguments.output_directory, use_ptx=False)
    print(f"Compiled {len(MODULES)} modules for sm_{arguments.architecture}.")

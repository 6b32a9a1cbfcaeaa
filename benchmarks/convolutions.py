"""Time the SD VAE in fp32 on an AVX2 CPU, with and without Winograd convolutions, each in its own process.

A CPU with AVX-512 is restricted to AVX2, which is what most desktops have.
"""

import os
import subprocess
import sys
from contextlib import nullcontext

import torch
from timing import HEADING, StageTimer

from splatent_core.hub import DEFAULT_VAE, vae

_AVX2_ENVIRONMENT = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def measure_vae(method: str) -> None:
    vae.choose_vae_dtype = lambda device: torch.float32
    if method == "torch":
        vae.enable_fast_convolutions = lambda device: nullcontext()
    model, timer = vae.DiffusersVae(DEFAULT_VAE, torch.device("cpu")), StageTimer(method, "640×352")
    latent = timer.time_call("encode", lambda: model.encode(torch.rand(1, 3, 352, 640)))
    timer.time_call("decode", lambda: model.decode(latent))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_vae(sys.argv[1])
    else:
        print(HEADING, flush=True)
        for method in ("torch", "Winograd"):
            subprocess.run([sys.executable, __file__, method], env=os.environ | _AVX2_ENVIRONMENT, check=True)

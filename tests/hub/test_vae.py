"""The diffusers VAE."""

import pytest
import torch
from support.helpers import CPU

from splatent_core.hub import DEFAULT_VAE, vae
from splatent_core.measure.metrics import compute_psnr


@pytest.mark.download
def test_bfloat16_vae_matches_float32(views, monkeypatch):
    photo, latents, images = views.get_image(0, CPU, (64, 40))[None], [], []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(vae, "choose_vae_dtype", lambda _, dtype=dtype: dtype)
        model = vae.DiffusersVae(DEFAULT_VAE, CPU)
        latents.append(model.encode(photo))
        images.append(model.decode(latents[-1]))
    assert (latents[1] - latents[0]).norm() < 0.02 * latents[0].norm() and compute_psnr(*images) > 40

"""Fit configurations, renders and scores that several test packages share."""

from dataclasses import replace

import torch
from support.helpers import QUICK_CONFIG, BlockVae

from splatent_core.measure.metrics import compute_psnr
from splatent_core.ops.images import to_float
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.splat import Splatter

MINIMAL_CONFIG = replace(QUICK_CONFIG, steps=12, max_gaussians=1_500, pixel_count=1_000)


def compute_mean_psnr(scene, backend, test_views):
    frames = ReferenceRefiner(Splatter(scene, backend)).frames(test_views.cameras)
    pairs = zip(frames, test_views.photos, strict=True)
    return sum(compute_psnr(frame.image.cpu(), to_float(photo)) for frame, photo in pairs) / len(test_views)


FINE_VAE = BlockVae(channels=16, ratio=2, seed=1)


def render_refined(scene, backend, cameras):
    frames = list(ReferenceRefiner(Splatter(scene, backend)).frames(cameras))
    return torch.stack([frame.image.cpu() for frame in frames]), torch.stack([frame.holes.cpu() for frame in frames])


def stack_images(views):
    return torch.stack([to_float(photo) for photo in views.photos])


class ScalingDenoiser:
    def __init__(self, factor):
        self.factor, self.grids = factor, []

    def __call__(self, grids):
        self.grids += list(grids)
        return self.factor * grids

    def get_batch_size(self, grid):
        return 2

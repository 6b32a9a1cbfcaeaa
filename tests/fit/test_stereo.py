"""Plane-sweep stereo against the demo scene's ray-traced depth."""

import pytest
import torch
from support.helpers import CPU

from splatent_core.demo import trace_depth
from splatent_core.fit.stereo import DisparityRange, run_plane_sweep
from splatent_core.progress import ignore_progress


@pytest.mark.slow
def test_plane_sweep_matches_traced_depth(views, backend):
    images = torch.stack([views.get_image(index, CPU) for index in range(len(views))])
    expected_depth = torch.stack([trace_depth(camera) for camera in views.cameras])[:, None]
    ranges = [DisparityRange(0.05, 0.8, 64)] * len(views)  # The true disparities are 0.13 to 0.69.
    maps = run_plane_sweep(views.cameras.to_device(CPU), images, ranges, None, backend, ignore_progress)
    log_errors = (maps.disparity * expected_depth).log().abs()
    reliable_errors = log_errors[maps.is_reliable]
    assert maps.is_reliable.float().mean() > 0.86  # Measured: 0.880.
    assert reliable_errors.median() < 0.008  # Measured: 0.0074.
    assert (reliable_errors > 0.1).float().mean() < 0.04  # Measured: 0.036.
    assert log_errors[~maps.is_reliable].median() > 10 * reliable_errors.median()  # Measured: 13 times.

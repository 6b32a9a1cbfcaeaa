import torch

from splatent_core.cameras import Cameras, LocalSpace
from splatent_core.corrections import CorrectionInterpolator, Corrections
from splatent_core.demo import create_demo_cameras


def interpolate_step(cameras):
    """Interpolate a log gain that steps from 0 to 1 halfway along the cameras, at those cameras."""
    log_gains = (torch.arange(len(cameras)) >= len(cameras) // 2).float()[:, None].expand(-1, 3)
    interpolator = CorrectionInterpolator(cameras, Corrections(log_gains, torch.zeros(len(cameras), 6)))
    return interpolator.interpolate_at(cameras).log_gains[:, 0]


def test_exposure_follows_a_walk_into_another_room():
    centres = torch.linspace(0, 6, 120).double()[:, None] * torch.tensor([0, 0, 1])
    cameras = Cameras.from_poses(torch.eye(3).double().expand(120, 3, 3), centres, torch.eye(3).double(), (8, 8))
    log_gains = interpolate_step(cameras)
    assert log_gains[:54].abs().max() < 0.05 and log_gains[66:110].min() > 0.93


def test_exposure_changes_slowly_along_an_orbit():
    cameras = LocalSpace(torch.zeros(3).double(), 2.5).to_local_cameras(create_demo_cameras(120))
    assert interpolate_step(cameras).diff().abs().max() < 0.075  # Measured: 0.067.

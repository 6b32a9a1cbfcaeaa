"""Lens distortion models, and the pinhole camera of an undistorted photo."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...cameras import Cameras
from ...errors import SplatentError
from ...warping import compute_border_distance


@dataclass(frozen=True)
class Lens:
    """Distortion coefficients of the supported COLMAP, OpenCV and Metashape models. The default is a pinhole."""

    radial: tuple[float, ...] = ()
    """Coefficients of r², r⁴, ..."""
    radial_denominator: tuple[float, ...] = ()
    """Coefficients of r², r⁴, ... in the denominator of OpenCV's rational model."""
    tangential: tuple[float, float] = (0, 0)
    """OpenCV's p1 and p2."""
    prism: tuple[float, float] = (0, 0)
    """The thin-prism coefficients sx1 and sy1."""
    is_fisheye: bool = False
    """Whether the radius is first replaced by the angle from the optical axis."""
    omega: float = 0
    """The parameter of COLMAP's FOV model, in radians."""
    skew: float = 0
    """The multiple of y that is added to x after distortion."""

    @classmethod
    def from_parameters(cls, values: Mapping[str, float], is_fisheye: bool = False) -> "Lens":
        """Create a lens from k1 to k6, p1, p2, sx1, sy1, omega and skew. Missing parameters are 0.

        If k5 or k6 is present, k4 to k6 form the denominator, as in OpenCV.
        """
        k = tuple(values.get(f"k{order}", 0) for order in range(1, 7))
        radial, denominator = (k[:3], k[3:]) if "k5" in values or "k6" in values else (k[:4], ())
        tangential, prism = (values.get("p1", 0), values.get("p2", 0)), (values.get("sx1", 0), values.get("sy1", 0))
        return cls(radial, denominator, tangential, prism, is_fisheye, values.get("omega", 0), values.get("skew", 0))

    @property
    def coefficients(self) -> tuple[float, ...]:
        return *self.radial, *self.radial_denominator, *self.tangential, *self.prism, self.omega, self.skew

    @property
    def has_distortion(self) -> bool:
        return self.is_fisheye or any(self.coefficients)

    def apply_distortion(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Map undistorted to distorted normalised image coordinates (focal length 1, origin on the optical axis)."""
        if self.is_fisheye or self.omega:
            radius = torch.hypot(x, y).clamp(min=1e-8)
            distorted_radius = (
                (2 * math.tan(self.omega / 2) * radius).atan() / self.omega if self.omega else radius.atan()
            )
            x, y = x * distorted_radius / radius, y * distorted_radius / radius
        r2, (p1, p2) = x * x + y * y, self.tangential
        radial_scale = _evaluate_polynomial(r2, self.radial) / _evaluate_polynomial(r2, self.radial_denominator)
        x, y = (
            x * radial_scale + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + self.prism[0] * r2,
            y * radial_scale + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + self.prism[1] * r2,
        )
        return x + self.skew * y, y

    def compute_sampling_grid(self, pixels: Tensor, pinhole: Cameras, distorted_camera: Cameras) -> Tensor:
        """Map (3, H, W) homogeneous pixels of `pinhole` to (1, 2, H, W) positions in the distorted photo.

        Positions range from −1 to 1, as for `grid_sample`.
        """
        x, y = self.apply_distortion(*torch.einsum("ij,jhw->ihw", pinhole.K[0].inverse()[:2].to(pixels), pixels))
        (fx, _, cx), (_, fy, cy), _ = distorted_camera.K[0].tolist()
        width, height = distorted_camera.size
        return torch.stack([(fx * x + cx) * 2 / width - 1, (fy * y + cy) * 2 / height - 1])[None]

    def compute_pinhole_camera(self, distorted_camera: Cameras) -> Cameras:
        """Return the camera with its focal length increased just enough that undistortion leaves no empty border."""
        if not self.has_distortion:
            return distorted_camera
        xs, ys = (torch.linspace(0, side, 33, dtype=torch.float64) for side in distorted_camera.size)
        x, y = torch.meshgrid(xs, ys, indexing="xy")
        pixel_grid = torch.stack([x, y, torch.ones_like(x)])
        for step in range(120):
            zoom = 1.001 ** (step + step * step / 5)
            candidate = replace(distorted_camera, K=distorted_camera.K * distorted_camera.K.new_tensor([zoom, zoom, 1]))
            positions = self.compute_sampling_grid(pixel_grid, candidate, distorted_camera)
            if compute_border_distance(positions).min() > -1e-3:  # About half a pixel.
                return candidate
        raise SplatentError(
            f"The lens of {distorted_camera.names[0]} has implausibly large distortion coefficients: {self}."
        )


def _evaluate_polynomial(r2: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    """Return 1 + c₁·r² + c₂·r⁴ + ... by Horner's method."""
    result = torch.zeros_like(r2)
    for coefficient in reversed(coefficients):
        result = (result + coefficient) * r2
    return 1 + result

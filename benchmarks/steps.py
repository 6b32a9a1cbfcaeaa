"""Times one step's compositing, forward and backward, on each backend."""

from timing import StageTimer

from splatent_core.errors import SplatentError
from splatent_core.raster.backends import BACKEND_NAMES, choose_backend
from splatent_core.raster.reference.backend import Backend
from splatent_core.raster.reference.projection import Splats
from splatent_core.scene import Scene
from splatent_core.splat import Splatter


def list_available_backends() -> list[Backend]:
    backends = []
    for name in sorted(BACKEND_NAMES[1:], key=lambda name: name != "torch"):  # The reference comes first.
        try:
            backends.append(choose_backend("auto", name))
        except SplatentError as error:
            print(f"<!-- {error} -->")
    return backends


def choose_baseline_backend() -> Backend:
    """Return gsplat if it is available, or else the default backend."""
    return next((backend for backend in list_available_backends() if backend.name == "gsplat"), choose_backend())


def time_compositors(scene: Scene, repeat_count: int) -> None:
    """Composite two views of about 37,000 pixels, as a fit does. Results must match the reference backend's."""
    expected = None
    for backend in list_available_backends():
        cameras, gaussians = Splatter(scene, backend).input_cameras[[0, 1]], scene.gaussians.to(backend.device)
        cameras = cameras.scale_resolution(cameras.compute_downscale_factor(37_000))
        splats = backend.project_gaussians(gaussians, cameras)
        colours = backend.compute_colours(gaussians, cameras.centres)
        leaves = splats.gaussians2d.detach().requires_grad_(), colours.detach().requires_grad_()
        timer = StageTimer("compositor", f"{len(gaussians):,} Gaussians")
        for label, count in (("first", 1), (f"{repeat_count} steps", repeat_count)):
            with timer.time_stage(f"{backend.name}, {label}"):
                for _ in range(count):
                    image = backend.composite(Splats(leaves[0], splats.depths, splats.size), leaves[1])
                    image.square().sum().backward()
        results = image.detach(), *(leaf.grad for leaf in leaves)
        expected = expected or results
        for actual, reference in zip(results, expected, strict=True):
            if not (actual - reference).norm() < 0.01 * reference.norm():
                raise SystemExit(f"{backend.name} disagrees with the reference compositor.")

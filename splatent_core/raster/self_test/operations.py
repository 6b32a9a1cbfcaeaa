"""Each Backend operation on small seeded inputs, and the comparison of its results with the reference.

Each `run_*` function returns named outputs and gradients. The names appear in the self-test's error message.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...cameras import Cameras, Size, compute_pose_distances
from ...ops.images import resize_images
from ...ops.transfer import copy_in_background
from ...progress import ignore_progress
from ...warping import UNIT_SIZE, compute_reprojection_matrices
from ..reference.adam import AdamState
from ..reference.backend import Backend
from ..reference.blend import GUIDE_CHANNEL_COUNT, VISIBILITY, ReferenceSet, Surface
from ..reference.losses import DETAIL, OPACITY, STEREO, USABLE, SurfaceBatch
from ..reference.raw import COLOUR, LOG_SCALES, LOGIT_OPACITY, QUATERNIONS, RAW_ROW_COUNT, activate_parameters
from ..reference.warp import Composition, WarpLayer

type Outputs = dict[str, Tensor]

TOLERANCE = 0.02
"""The largest accepted relative L1 error. Rounding causes less than a tenth of it."""
_VIEW_COUNT = 12


class MismatchError(Exception):
    """A backend's output differs from the reference's by more than TOLERANCE."""


class SeededInputs:
    """Random raw Gaussians, cameras and images that are identical on every device. `size` is (width, height)."""

    def __init__(self, device: torch.device, size: Size = (45, 34), gaussian_count: int = 500) -> None:
        self.device, self.size, self._generator = device, size, torch.Generator().manual_seed(0)
        self.raw = 2 * self.sample_uniform(RAW_ROW_COUNT, gaussian_count) - 1
        self.raw[LOG_SCALES:QUATERNIONS] -= 3
        K = self.raw.new_tensor([[size[0], 0, size[0] / 2], [0, size[0], size[1] / 2], [0, 0, 1]])
        centres = 0.4 * self.sample_uniform(_VIEW_COUNT, 3) - K.new_tensor([0.2, 0.2, 1.6])
        up = K.new_tensor([0, -1, 0])
        self.cameras = Cameras.from_look_at(centres, 0.2 * self.sample_uniform(_VIEW_COUNT, 3), up, K, size)

    def sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self.device)

    def sample_smooth_planes(self, *shape: int, size: Size | None = None) -> Tensor:
        """(*shape, H, W) low-frequency noise in 0..1."""
        planes = resize_images(
            torch.rand(shape + (5, 7), generator=self._generator).flatten(0, -3)[None], size or self.size
        )
        return planes[0].unflatten(0, shape).to(self.device)

    def create_indices(self, *shape: int) -> Tensor:
        """Indices of source views. Views 0 and 1 are the targets, and are excluded."""
        return (2 + torch.arange(torch.Size(shape).numel(), device=self.device) % (_VIEW_COUNT - 2)).view(shape)

    def create_transfers(self, source_count: int) -> Tensor:
        """(2, source_count, 3, 4) reprojection matrices from the two target views to source views."""
        return compute_reprojection_matrices(
            self.cameras[[0, 1]], self.cameras.select_on_device(self.create_indices(2 * source_count), self.size)
        )

    def add_gradients(self, outputs: Outputs, leaves: Outputs) -> Outputs:
        """`outputs`, plus the gradients of their randomly weighted sum with respect to `leaves`."""
        weights = [self.sample_uniform(*output.shape) - 0.3 for output in outputs.values()]
        gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), weights)
        return outputs | {f"gradient of the {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def run_render_raw(backend: Backend, inputs: SeededInputs) -> Outputs:
    row_groups = inputs.raw.tensor_split([LOG_SCALES, QUATERNIONS, LOGIT_OPACITY, COLOUR])
    names = "positions", "scales", "rotations", "opacities", "colours"
    fields = {name: part.clone().requires_grad_() for name, part in zip(names, row_groups, strict=True)}
    projections, statistics = inputs.cameras[[0, 1]].projections.requires_grad_(), torch.ones_like(inputs.raw[:2])
    planes = backend.render_raw(torch.cat(list(fields.values())), projections, inputs.size, statistics)
    outputs = inputs.add_gradients({"image": planes}, fields | {"projections": projections})
    return outputs | {"densification statistics": statistics[0]}


def run_render(backend: Backend, inputs: SeededInputs, band_count: int = 16) -> Outputs:
    raw = inputs.raw.requires_grad_()
    harmonics = (inputs.sample_uniform(inputs.raw.shape[1], band_count, 3) - 0.5).requires_grad_()
    planes = backend.render_gaussians(replace(activate_parameters(raw), colour_sh=harmonics), inputs.cameras[[0, 1]])
    return inputs.add_gradients({"image with harmonics": planes}, {"geometry": raw, "harmonics": harmonics})


def run_harmonics(backend: Backend, inputs: SeededInputs, band_count: int = 16) -> Outputs:
    """Spherical harmonics without autograd, and their adjoint. Half of the Gaussians have no gradient."""
    means, centres = inputs.raw[:LOG_SCALES].T, inputs.cameras[[0, 1]].centres
    bands = inputs.sample_uniform(band_count, 3, len(means)) - 0.5
    values = backend.evaluate_sh(bands.permute(2, 0, 1), means, centres)
    gradients = inputs.sample_uniform(*values.shape)
    gradients[..., len(means) // 2 :] = 0
    backend.accumulate_sh_adjoint(bands, means, centres, gradients)
    return {"harmonics": values, "adjoint of the harmonics": bands}


def run_features(backend: Backend, inputs: SeededInputs) -> Outputs:
    splats = backend.project_gaussians(activate_parameters(inputs.raw), inputs.cameras[[0, 1]].scale_resolution(2))
    outputs = {}
    for channel_count in 1, 4, 16:
        renderer = backend.create_feature_renderer(splats, 2, channel_count)
        features = inputs.sample_uniform(inputs.raw.shape[1], channel_count)
        outputs[f"{channel_count}-channel latent"] = renderer.render_features(features)
        outputs[f"{channel_count}-channel latent solve"] = sums = torch.zeros_like(features)
        renderer.accumulate_adjoint(features, torch.cos, sums)
    return outputs


def run_poses(backend: Backend, inputs: SeededInputs) -> Outputs:
    cameras, offsets = inputs.cameras, (0.05 * inputs.sample_uniform(_VIEW_COUNT, 6)).requires_grad_()
    indices, unit_cameras = torch.arange(2, device=inputs.device), cameras.resize_to([UNIT_SIZE] * _VIEW_COUNT)
    projections, matrices = backend.compute_view_matrices(
        cameras, unit_cameras, offsets, indices, inputs.create_indices(2, 3)
    )
    outputs = {"projections": projections / inputs.size[0], "transfers": matrices}
    return inputs.add_gradients(outputs, {"pose offsets": offsets})


def run_surface_loss(
    backend: Backend, inputs: SeededInputs, neighbour_count: int = 3, has_mattes: bool = True
) -> Outputs:
    targets = inputs.sample_smooth_planes(3, USABLE + 1)
    planes = (0.2 + 0.8 * inputs.sample_smooth_planes(2, 5)).requires_grad_()
    targets[:, DETAIL:STEREO] *= 0.2
    targets[:, STEREO] *= targets[:, 0] > 0.4
    targets[:, OPACITY:] = (3 * targets[:, OPACITY:]).clamp(max=1)
    batch = SurfaceBatch(
        targets[:, : None if has_mattes else OPACITY].contiguous(),
        torch.tensor([2, 0], device=inputs.device),
        inputs.sample_uniform(2, 3),
        0.8 + 0.4 * inputs.sample_uniform(2, 3),
        0.2 * inputs.sample_smooth_planes(_VIEW_COUNT, 4, size=(33, 21)).movedim(1, -1).contiguous(),
        inputs.create_indices(2, neighbour_count),
        0.8 + 0.4 * inputs.sample_uniform(2, neighbour_count, 3),
        inputs.create_transfers(neighbour_count).requires_grad_(),
    )
    loss, exposure = backend.compute_surface_loss(planes, batch)
    outputs = inputs.add_gradients({"loss": loss}, {"planes": planes, "transfers": batch.transfers})
    grad_colour, grad_disparity, grad_alpha = outputs.pop("gradient of the planes").split([3, 1, 1], 1)
    gradients = {
        "gradient of colour": grad_colour,
        "gradient of disparity": grad_disparity,
        "gradient of alpha": grad_alpha,
    }
    return outputs | gradients | {"exposure": exposure}


def run_steps(backend: Backend, inputs: SeededInputs) -> Outputs:
    """Six optimisation steps on different inputs, so that a backend that records steps also replays some."""
    values, size = inputs.raw.clone().requires_grad_(), inputs.size
    photos = inputs.sample_smooth_planes(6, 1, 3)
    projections = inputs.cameras.projections
    betas = values.new_tensor([0.9, 0.99])
    moments, learning_rates = values.new_zeros(2, *values.shape), 0.01 * inputs.sample_uniform(RAW_ROW_COUNT, 1)
    state = AdamState(moments, learning_rates, torch.ones_like(betas), (0.9, 0.99), 1e-4, 0.5)

    def run_step(batch: Outputs) -> None:
        planes = fit_backend.render_raw(values, batch["projections"], size, None)
        (gradient,) = torch.autograd.grad(fit_backend.compute_photometric_loss(planes[:, :3], batch["photos"]), values)
        with torch.no_grad():
            state.beta_powers.mul_(betas)
            fit_backend.update_adam(values, gradient, state)

    def run_segment() -> None:
        for index, photo in enumerate(photos):
            runner.run_step(run_step, {"photos": photo, "projections": projections[index, None]}, None, None)

    with backend.open_fit_context() as fit_backend:
        runner = fit_backend.create_step_runner(ignore_progress)
        runner.run_segment(run_segment, [values, moments, state.beta_powers])
    return {"fit": values - inputs.raw}


def run_stereo(backend: Backend, inputs: SeededInputs) -> Outputs:
    targets = inputs.sample_smooth_planes(2, 4)
    sources = inputs.sample_smooth_planes(2, 3, 4)
    disparities = inputs.sample_uniform(2, 5).cumsum(1)
    costs = backend.compute_matching_costs(0.7 * targets, 0.7 * sources, inputs.create_transfers(3), disparities)
    return {"stereo costs": costs, "stereo paths": backend.aggregate_costs(3 * inputs.sample_uniform(*costs.shape))}


def run_surfaces(backend: Backend, inputs: SeededInputs) -> Outputs:
    image, disparity = inputs.sample_smooth_planes(2, 3), 0.5 + inputs.sample_smooth_planes(2, 1)
    weight = (4 * inputs.sample_smooth_planes(2, 1) - 2).clamp(0, 1)
    step_disparity = 1 + (20 * disparity - 20).sigmoid()
    return {
        "filled holes": backend.fill_holes(image * weight, weight) - 0.5,
        "normals": backend.compute_plane_vectors(inputs.cameras[[0, 1]], disparity),
        "outlines": backend.snap_to_edges(step_disparity, image),
    }


def run_blend(backend: Backend, inputs: SeededInputs, reference_count: int = 10) -> Outputs:
    cameras = inputs.cameras[[0, 1]]
    guide_indices = inputs.create_indices(2, reference_count)
    disparity = 0.5 + 0.1 * inputs.sample_smooth_planes(2, 1)
    guides = inputs.sample_smooth_planes(_VIEW_COUNT, GUIDE_CHANNEL_COUNT, size=(33, 21))
    guides[:, 0] = 0.45 + 0.2 * guides[:, 0]
    references = ReferenceSet(
        guides.movedim(1, -1).contiguous(),
        guide_indices,
        inputs.create_transfers(reference_count),
        cameras.centres[:, None] - inputs.cameras.centres[guide_indices],
        compute_pose_distances(cameras, inputs.cameras).gather(1, guide_indices),
        inputs.sample_uniform(2, reference_count),
    )
    surface = Surface(
        cameras, disparity, inputs.sample_smooth_planes(2, 3), 20 * inputs.sample_smooth_planes(2, 3) - 10
    )
    samples = backend.sample_references(surface, references)
    weights, summary = backend.compute_blend_weights(samples)
    planes = {f"blend summary {index}": plane + 0.01 for index, plane in enumerate(summary.unbind(1))}
    return planes | {"visibility": samples[:, :, VISIBILITY], "blend weights": weights}


def run_compose(backend: Backend, inputs: SeededInputs) -> Outputs:
    render_size, weight_size = ((-(-inputs.size[0] // factor), -(-inputs.size[1] // factor)) for factor in (2, 4))
    first_source, second_source = (
        backend.prepare_source(inputs.sample_uniform(1, 3, *shape) - 0.5) for shape in ((20, 33), (41, 9))
    )
    composition = Composition(
        inputs.size,
        inputs.sample_uniform(2, 3, *render_size[::-1]),
        0.5 + inputs.sample_smooth_planes(2, 1, size=render_size),
        (2 * inputs.sample_smooth_planes(2, 3, size=weight_size) - 0.7).clamp(min=0),
        (1.5 * inputs.sample_smooth_planes(2, 4, size=weight_size)).clamp(max=1),
        inputs.create_transfers(3),
        [[WarpLayer(0, first_source, 1), WarpLayer(2, first_source, 0.3), WarpLayer(2, second_source, 0.7)], []],
        0.8 + 0.4 * inputs.sample_uniform(2, 3),
        hole_threshold=0.8,
    )
    images, holes, disparity = backend.compose_frames(composition)
    copies = torch.zeros(*disparity.shape, 3)
    with copy_in_background() as start_copies:
        start_copies([(copies, images.movedim(1, -1))])
    return {"refined frame": images - 0.5, "holes": holes, "disparity": disparity, "copy to the host": copies}


OPERATIONS: tuple[Callable[[Backend, SeededInputs], Outputs], ...] = (
    run_render_raw,
    run_render,
    run_harmonics,
    run_features,
    run_poses,
    run_surface_loss,
    run_steps,
    run_stereo,
    run_surfaces,
    run_blend,
    run_compose,
)


def measure_errors(
    operation: Callable[[Backend, SeededInputs], Outputs],
    backend: Backend,
    create_inputs: Callable[..., SeededInputs] = SeededInputs,
) -> dict[str, float]:
    """The relative L1 error of each output of `operation`, against the `torch` backend on the CPU.

    Rounding can flip a sign or a threshold at a few pixels. The L1 norm is insensitive to such outliers.
    """
    with torch.inference_mode(False), torch.enable_grad():
        backends = backend, Backend("torch", torch.device("cpu"))
        actual, expected = (operation(each, create_inputs(each.device)) for each in backends)
    with torch.no_grad():
        errors = {
            name: ((actual[name].cpu() - value).abs().sum(), value.abs().sum()) for name, value in expected.items()
        }
    return {name: float(error and error / norm) for name, (error, norm) in errors.items()}


def check_backend(backend: Backend) -> None:
    """Raise MismatchError if any output's error exceeds TOLERANCE or is NaN."""
    for operation in OPERATIONS:
        for name, error in measure_errors(operation, backend).items():
            if not error <= TOLERANCE:
                raise MismatchError(f"wrong {name}, by {error:.0%}")

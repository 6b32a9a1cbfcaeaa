import torch
from support.helpers import CPU

from splatent_core.fit.densify import Densifier
from splatent_core.fit.parameters import GaussianParameters, get_default_learning_rates
from splatent_core.gaussians import Gaussians
from splatent_core.raster.reference.projection import convert_quaternions_to_matrices
from splatent_core.raster.reference.raw import compute_raw_fields


def create_densifier(scales):
    """Return a densifier and its parameters, for (N, 3) `scales`. Gaussian i has the colour value i."""
    count, quaternion = len(scales), torch.tensor([0.8, 0.1, -0.5, 0.3])
    colours = torch.arange(float(count))[:, None, None].repeat(1, 1, 3)
    gaussians = Gaussians(
        torch.zeros(count, 3), scales, quaternion.repeat(count, 1), torch.full((count,), 0.5), colours
    )
    parameters = GaussianParameters(compute_raw_fields(gaussians), get_default_learning_rates(1), CPU)
    densifier = Densifier(parameters)
    parameters.moments += 1
    densifier.statistics.add_(1)
    return densifier, parameters


def test_small_gaussians_are_cloned_and_large_ones_split():
    densifier, parameters = create_densifier(torch.tensor([0.1, 0.1, 1.6, 1.6])[:, None].repeat(1, 3))
    densifier.clone_and_split(torch.tensor([True, False, True, False]), split_scale_threshold=1)
    assert parameters["colour"][0].tolist() == [0, 0, 1, 2, 2, 3]
    assert torch.allclose(parameters["scales"].exp(), torch.tensor([0.1, 0.1, 0.1, 1, 1, 1.6]))
    assert parameters["means"].any(0).tolist() == [False, False, False, True, True, False]
    is_original = torch.tensor([1.0, 0, 1, 0, 0, 1])
    assert (parameters.moments == is_original).all() and (densifier.statistics == is_original).all()
    densifier.prune_gaussians(parameters["colour"][0] == 2)
    assert parameters["colour"][0].tolist() == [0, 0, 1, 3] and parameters.moments[0, 0].tolist() == [1, 0, 1, 1]


def test_split_means_are_sampled_from_the_parent_gaussian():
    torch.manual_seed(0)
    scales = torch.tensor([1.0, 0.5, 0.1])
    densifier, parameters = create_densifier(scales.repeat(5_000, 1))
    densifier.clone_and_split(torch.ones(5_000, dtype=torch.bool), split_scale_threshold=0.7)
    axes = convert_quaternions_to_matrices(parameters["quats"].T)[..., 0] * scales
    assert torch.allclose(parameters["means"].cov(), axes @ axes.T, atol=0.03)

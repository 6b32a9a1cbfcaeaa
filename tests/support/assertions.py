"""Comparisons that several test packages share."""

from dataclasses import fields, is_dataclass

import torch

from splatent_core.ops.images import apply_box_blur


def assert_equal(first, second):
    if is_dataclass(first):
        for field in fields(first):
            assert_equal(getattr(first, field.name), getattr(second, field.name))
    elif isinstance(first, tuple):
        for pair in zip(first, second, strict=True):
            assert_equal(*pair)
    else:
        assert torch.equal(first, second) if torch.is_tensor(first) else first == second


def assert_same_views(actual, expected):
    assert actual.cameras.names == expected.cameras.names and actual.cameras.sizes == expected.cameras.sizes
    assert torch.allclose(actual.cameras.K, expected.cameras.K)
    assert torch.allclose(actual.cameras.world_to_camera, expected.cameras.world_to_camera, atol=1e-9)
    assert all(map(torch.equal, actual.photos, expected.photos))
    assert torch.allclose(actual.points, expected.points) and torch.equal(actual.point_colours, expected.point_colours)


def estimate_pixel_shift(first, second):
    """The integer (y, x) shift, up to 3 pixels, that best aligns two high-pass filtered (H, W, 3) images."""
    first, second = (image - apply_box_blur(image, 9) for image in (first.movedim(-1, 0), second.movedim(-1, 0)))
    shifts = [(y, x) for y in range(-3, 4) for x in range(-3, 4)]
    return min(shifts, key=lambda shift: (first.roll(shift, (1, 2)) - second).abs().mean())

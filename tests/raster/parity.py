"""Backend parametrization and assertions for tests that compare a compiled backend with the reference."""

import pytest
from support.helpers import needs_warp

COMPILED_BACKENDS = [
    pytest.param("cpu", "numba"),
    pytest.param("cpu", "cuda", marks=[needs_warp, pytest.mark.slow]),
    pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
]
"""The device and the name of each backend that has its own kernels. `cuda` on the CPU uses Warp's CPU device."""


def assert_relative_error(actual_values, expected_values, tolerance):
    """Each pair of tensors must be within `tolerance` in relative L2 norm. Their devices may differ."""
    for actual, expected in zip(actual_values, expected_values, strict=True):
        assert (actual.cpu() - expected.cpu()).norm() <= tolerance * expected.cpu().norm()

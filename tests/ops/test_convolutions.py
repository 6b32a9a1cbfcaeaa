import pytest
import torch

from splatent_core.ops import convolutions


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="this torch has no NNPACK")
def test_winograd_strips_match_torchs_own_convolution(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(convolutions, "_VALUES_PER_STRIP", 10_000)
    layer, planes = torch.nn.Conv2d(8, 5, 3, padding=1).requires_grad_(False), torch.rand(2, 8, 53, 61)
    with convolutions.enable_fast_convolutions(planes.device):
        actual = layer(planes)
    assert torch.allclose(actual, layer(planes), atol=1e-4) and not torch.equal(actual, layer(planes))


def test_the_default_convolution_is_used_if_torch_lacks_the_nnpack_call(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.delattr(torch, "_nnpack_spatial_convolution")
    layer, planes = torch.nn.Conv2d(8, 5, 3, padding=1).requires_grad_(False), torch.rand(2, 8, 53, 61)
    with convolutions.enable_fast_convolutions(planes.device):
        actual = layer(planes)
    assert torch.equal(actual, layer(planes))

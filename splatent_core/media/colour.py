"""Conversion of HDR (ITU-R BT.2100) and wide-gamut video and HEIC to sRGB."""

import torch
from torch import Tensor

type Cicp = tuple[int, int]
"""ITU-T H.273 code points: transfer characteristics and colour primaries."""

_PQ, _HLG = 16, 18
_BT2020, _DISPLAY_P3 = 9, 12
"""H.273 code points of the transfer functions and primaries that need conversion."""
_WHITE_NITS = 203
_LUMINANCE_WEIGHTS = (0.2627, 0.6780, 0.0593)
_TO_BT709 = {
    _BT2020: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    _DISPLAY_P3: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}
_TONE_CURVE_KNEE = 0.7
"""Colours brighter than this fraction of diffuse white are compressed, with their hue kept."""


def should_convert_to_srgb(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_srgb(signal: Tensor, transfer: int, primaries: int) -> Tensor:
    """Convert an (H, W, 3) signal in 0..1 to uint8 sRGB. The tone curve is fixed, so frames stay consistent."""
    matrix = torch.tensor(_TO_BT709.get(primaries, _TO_BT709[_BT2020])).T
    if transfer in (_PQ, _HLG):
        linear = (
            (_convert_pq_to_nits(signal) if transfer == _PQ else _convert_hlg_to_nits(signal)) / _WHITE_NITS @ matrix
        ).clamp(min=0)
        peak = linear.amax(2, keepdim=True).clamp(min=_TONE_CURVE_KNEE)
        linear = linear * (1 - (1 - _TONE_CURVE_KNEE) ** 2 / (peak + 1 - 2 * _TONE_CURVE_KNEE)) / peak
    else:
        linear = (torch.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4) @ matrix).clamp(
            min=0
        )
    encoded = torch.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().clamp(0, 255).byte()


def _convert_pq_to_nits(signal: Tensor) -> Tensor:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clamp(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _convert_hlg_to_nits(signal: Tensor) -> Tensor:
    """Convert an HLG signal to luminance on the 1,000-nit reference display."""
    scene_linear = torch.where(
        signal < 0.5, signal**2 / 3, (((signal - 0.55991073) / 0.17883277).exp() + 0.28466892) / 12
    )
    return 1_000 * scene_linear * (scene_linear @ torch.tensor(_LUMINANCE_WEIGHTS))[..., None] ** 0.2

"""Input validation for every node. ComfyUI does not validate linked values, and its range check accepts NaN."""

import math
from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..splatent_core.cameras import Cameras
from ..splatent_core.direct.world_space import check_world_space
from ..splatent_core.errors import SplatentError


def validate_values(node: type[io.ComfyNode], inputs: dict[str, Any]) -> None:
    """Check that numbers are in range, that tensors are finite, and that `cameras` are in the scene's world space.

    A node class that sets `ACCEPTS_ANY_CAMERAS` skips the last check.
    """
    for socket in node.SCHEMA.inputs:
        value = inputs.get(socket.id)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(socket, io.Int.Input | io.Float.Input) and isinstance(item, int | float):
                _require_in_range(socket, item)
            elif isinstance(tensor := item.get("samples") if isinstance(item, dict) else item, Tensor):
                _require_finite(socket.id, tensor)
    cameras = inputs.get("cameras")
    if isinstance(cameras, Cameras) and "scene" in inputs and not getattr(node, "ACCEPTS_ANY_CAMERAS", False):
        check_world_space(inputs["scene"], cameras)


def _require_in_range(socket: io.Int.Input | io.Float.Input, value: float) -> None:
    minimum, maximum = -math.inf if socket.min is None else socket.min, math.inf if socket.max is None else socket.max
    if not minimum <= value <= maximum:
        raise SplatentError(f"`{socket.id}` is {value}, but must be from {minimum} to {maximum}.")


def _require_finite(name: str, tensor: Tensor) -> None:
    """NaN and infinity propagate to the minimum and maximum, so no mask of the size of `tensor` is allocated."""
    if not tensor.numel():
        raise SplatentError(f"`{name}` is empty. Check the node that made it.")
    if not torch.stack(tensor.aminmax()).isfinite().all():
        raise SplatentError(f"`{name}` holds NaN or infinite values. Check the node that made it.")

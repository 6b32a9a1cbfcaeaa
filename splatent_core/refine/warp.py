"""The public entry point for rendering with Reference Refine."""

from collections.abc import Iterator

from ..cameras import Cameras
from ..frames import Frame
from ..splat import Splatter
from ..vae import Vae
from .renderer import Renderer, RenderOptions


class ReferenceRefiner:
    def __init__(self, splatter: Splatter) -> None:
        self._splatter = splatter

    def frames(self, cameras: Cameras, vae: Vae | None = None) -> Iterator[Frame]:
        """Yield one frame per world-space camera. With a `vae`, each frame also has its latent."""
        return Renderer(self._splatter, RenderOptions(vae=vae)).render_frames(cameras)

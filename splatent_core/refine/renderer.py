"""The renderer that the nodes, the CLI and the library share: a scene and cameras in, frames out."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from ..cameras import Cameras
from ..errors import SplatentError
from ..frames import Frame, FrameBatch
from ..ops.memory import RENDER_MEMORY_SETTINGS, run_with_oom_retry
from ..progress import Progress, ignore_progress
from ..splat import Splatter
from ..vae import Vae, VaeFingerprint
from .backdrop import ContactShadow, apply_backdrop
from .calibration import calibrate_gain
from .compositing import ReferenceCompositor
from .grid import DEFAULT_REFERENCE_COUNT, Denoiser, refine_latents, require_sd_latents
from .passes import PassRenderer, PassSettings

REFINE_MODES = ("reference", "grid", "none")
_FRAME_BYTES_PER_PIXEL = 100
"""The peak memory of a full-resolution frame and its passes."""
_VAE_BYTES_PER_PIXEL, _MAX_VAE_BATCH_SIZE = 1_500, 8
"""The approximate peak memory of the SD VAE's encoder in half precision, and the limit on its batch size."""


@dataclass(frozen=True)
class RenderOptions:
    refine: str = "reference"
    """One of REFINE_MODES. `none` gives the scene's splatted latents, if it has latent features."""
    vae: Vae | None = None
    denoiser: Denoiser | None = None
    reference_count: int = DEFAULT_REFERENCE_COUNT
    input_gain: float = 0.0
    """Multiplies the splatted latents in `grid` mode. 0 calibrates it automatically."""
    settings: PassSettings = PassSettings()
    decode: bool = False
    """Whether to also decode each frame's latent. Needs `vae`."""


class Renderer:
    """Renders frames in batches. The result does not depend on the batch size.

    Two values are computed from the whole path: the depth pass's range, and Reference Refine's working resolution,
    which depends on the shortest focal length.
    """

    def __init__(self, splatter: Splatter, options: RenderOptions | None = None) -> None:
        """Raises SplatentError if `options` are incompatible with the scene."""
        self.splatter, self.options = splatter, options or RenderOptions()
        refine, vae = self.options.refine, self.options.vae
        if refine not in REFINE_MODES or (refine == "grid" and (self.options.denoiser is None or vae is None)):
            raise SplatentError(
                f"`refine` is {refine!r}, but must be `reference`, `none`, or `grid` with both a refiner and a VAE."
            )
        if refine != "reference" and vae is not None:
            splatter.scene.encoding.vae.require_same_space(VaeFingerprint.from_vae(vae), "the scene")
        if refine == "grid":
            require_sd_latents(splatter.scene)

    def crop_cameras(self, cameras: Cameras) -> Cameras:
        """Return the cameras of the output frames: cropped to a multiple of the VAE ratio if frames have latents."""
        if self.options.refine != "reference":
            return self.splatter.scene.crop_to_latent_grid(cameras)
        return cameras.crop_to_multiple(self.options.vae.ratio) if self.options.vae else cameras

    def render_frames(self, cameras: Cameras, progress: Progress = ignore_progress) -> Iterator[Frame]:
        return chain.from_iterable(self.render_batches(cameras, (), progress))

    def render_batches(
        self, cameras: Cameras, pass_names: Collection[str] = (), progress: Progress = ignore_progress
    ) -> Iterator[FrameBatch]:
        """Yield the frames of world-space `cameras` in order, on the backend's device. `progress` counts frames."""
        splatter, options, cameras = self.splatter, self.options, self.crop_cameras(cameras)
        backend, (local_cameras, gains) = splatter.backend, splatter.correct_cameras(cameras)
        uses_photos = options.refine == "reference" and splatter.scene.has_photos
        source = ReferenceCompositor(splatter, local_cameras) if uses_photos else splatter
        pass_renderer = PassRenderer(splatter, local_cameras, options.settings)
        scene, shadow = splatter.scene, None
        if scene.ground and scene.shadow_opacity:
            shadow = ContactShadow(scene, scene.ground, backend.device)
        pixel_count = cameras.max_pixel_count
        progress(0, len(cameras))
        if options.refine == "grid" and options.denoiser and not options.input_gain:
            gain = calibrate_gain(
                options.denoiser, splatter, options.reference_count, lambda *_: progress(0, len(cameras))
            )
            self.options = replace(options, input_gain=gain)

        def render_images(indices: list[int]) -> FrameBatch:
            with backend.reserve_cores():
                batch = source.render_batch(local_cameras[indices], gains[indices[0] : indices[-1] + 1])
                batch = replace(
                    batch, passes={name: pass_renderer.compute_pass(name, batch, indices) for name in pass_names}
                )
                if scene.background:
                    batch = apply_backdrop(
                        batch, scene.background, shadow.render_shadows(local_cameras[indices]) if shadow else None
                    )
                return replace(batch, image=options.settings.fill_holes(batch))

        frame_bytes = source.estimate_frame_bytes(local_cameras) + _FRAME_BYTES_PER_PIXEL * pixel_count
        batch_size = vae_batch_size = backend.get_frame_batch_size(frame_bytes)
        if options.vae:
            vae_batch_size = backend.get_batch_size(_MAX_VAE_BATCH_SIZE, _VAE_BYTES_PER_PIXEL * pixel_count)
        for indices, images in run_with_oom_retry(
            cameras.split_batches(batch_size), render_images, RENDER_MEMORY_SETTINGS
        ):
            for done_count, batch in self._add_latents(images, cameras[indices], vae_batch_size):
                yield batch
                progress(indices[0] + done_count, len(cameras))

    def _add_latents(self, images: FrameBatch, cameras: Cameras, batch_size: int) -> Iterator[tuple[int, FrameBatch]]:
        """Add latents to `images` in batches that fit the VAE. Yields (cumulative frame count, batch)."""
        options, splatter = self.options, self.splatter

        def add_batch_latents(indices: list[int]) -> FrameBatch:
            batch, latents = images.slice_frames(indices[0], indices[-1] + 1), None
            if options.refine == "reference":
                latents = options.vae.encode(batch.image) if options.vae else None
            elif splatter.scene.latent_features is not None:
                latents = splatter.render_latents(cameras[indices])
            if options.refine == "grid" and options.denoiser and latents is not None:
                arguments = splatter.scene, cameras[indices], options.reference_count, options.input_gain
                latents = refine_latents(options.denoiser, latents, *arguments)
            decoded = options.vae.decode(latents) if options.decode and options.vae and latents is not None else None
            return replace(batch, latent=latents, decoded=decoded)

        for indices, batch in run_with_oom_retry(
            cameras.split_batches(batch_size), add_batch_latents, RENDER_MEMORY_SETTINGS
        ):
            yield indices[-1] + 1, batch

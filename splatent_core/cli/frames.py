"""Writes rendered frames as images, latents and a video."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath

from ..cameras import Cameras
from ..errors import SplatentError
from ..formats.outputs.manifest import WritePolicy, claim_outputs
from ..formats.outputs.writers import DEFAULT_FPS, open_video_writer, write_latent
from ..frames import log_hole_warning
from ..media.photos import write_photo
from ..ops.images import to_uint8
from ..refine.passes import PASS_NAMES
from ..refine.renderer import Renderer
from ..scene import TRANSPARENT
from ..system.files import create_write_queue
from .terminal import open_progress_bar


def write_frames(
    renderer: Renderer,
    cameras: Cameras,
    output_directory: Path,
    policy: WritePolicy,
    video: Path | None = None,
    passes: Sequence[str] = (),
    fps: float = DEFAULT_FPS,
) -> None:
    stems = [str(PurePosixPath(name).with_suffix("")) for name in cameras.names]
    stem, use_count = Counter(stem.casefold() for stem in stems).most_common(1)[0]
    if use_count > 1:
        raise SplatentError(f"{use_count} views would all be written as {stem}.png. Rename their photos.")
    suffixes = [".png", ".latent"] if renderer.options.vae else [".png"]
    files = [output_directory / f"{stem}{suffix}" for stem in stems for suffix in suffixes]
    files += [output_directory / name / f"{stem}.png" for name in passes for stem in stems]
    is_sequence, output_files = all(map(str.isdecimal, stems)), set(files)
    is_transparent = renderer.splatter.scene.background == TRANSPARENT

    def is_stale(path: Path) -> bool:
        """Whether a file from an earlier run could be mistaken for an output of this run."""
        is_frame = path.with_suffix(".png") in output_files or (is_sequence and path.stem.isdecimal())
        return is_frame and path.suffix in (".png", ".latent")

    with (
        claim_outputs(
            [*files, *filter(None, [video])], policy, is_stale, [output_directory / name for name in PASS_NAMES]
        ),
        open_progress_bar("Render") as progress,
        ExitStack() as open_files,
        create_write_queue() as submit_write,
    ):
        batches, append_frame = log_hole_warning(renderer.render_batches(cameras, passes, progress)), None
        for stem, frame in zip(stems, chain.from_iterable(batches), strict=True):
            image = to_uint8(frame.output_image)
            photo = to_uint8(replace(frame, image=frame.output_image).to_rgba()) if is_transparent else image
            submit_write(partial(write_photo, photo, output_directory / f"{stem}.png"))
            for name, planes in frame.passes.items():
                submit_write(partial(write_photo, to_uint8(planes).squeeze(2), output_directory / name / f"{stem}.png"))
            if renderer.options.vae and frame.latent is not None:
                write_latent(frame.latent[None], output_directory / f"{stem}.latent")
            if video:
                size = image.shape[1], image.shape[0]
                append_frame = append_frame or open_files.enter_context(open_video_writer(video, size, fps))
                append_frame(image)

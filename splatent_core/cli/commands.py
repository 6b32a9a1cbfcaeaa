"""One handler per subcommand."""

import json
import logging
from argparse import Namespace
from dataclasses import replace
from pathlib import Path, PurePosixPath

import torch

from ..bake.baking import bake_splat
from ..bake.presets import MAX_SH_DEGREE
from ..cameras import Cameras
from ..demo import render_demo_views
from ..direct.framing import Framing
from ..direct.stabilise import stabilise_source_cameras
from ..direct.upright import check_export_space, dilate_gaussians, to_export_space
from ..direct.world_space import check_world_space
from ..edit.encoding import encode_scene
from ..edit.erase import erase_object
from ..edit.view_masks import mask_views
from ..errors import SplatentError
from ..fit import fitting
from ..fit.imported import create_scene_from_splat
from ..formats.captures.colmap import list_project_files, write_colmap
from ..formats.captures.finder import ImageFinder
from ..formats.outputs.manifest import WritePolicy, claim_outputs, require_writable_outputs
from ..formats.outputs.writers import DEFAULT_FPS, write_splats
from ..formats.scene_file import load_scene, require_replaceable, save_scene
from ..formats.source import NoPhotosError, load_all_views, load_cameras, load_views
from ..formats.splats.files import SPLAT_FORMATS, get_splat_format, read_splats
from ..formats.splats.ply import read_ply_camera, read_ply_splats, read_ply_up_vector
from ..gaussians import Gaussians
from ..hub.unet import DiffusersDenoiser
from ..hub.vae import DiffusersVae
from ..measure import evaluation, metrics
from ..measure.holdout import split_views
from ..measure.spectrum import plot_spectra
from ..measure.validation import select_test_views
from ..media.depth_priors import read_depth_directory
from ..media.limits import MAX_PIXELS
from ..media.masks import read_mask
from ..media.photos import write_photo
from ..motions import camera_path
from ..ops.images import resize_images
from ..raster.backends import choose_backend, choose_device
from ..raster.reference.backend import Backend
from ..refine.passes import PassSettings
from ..refine.renderer import Renderer, RenderOptions
from ..scene import Scene
from ..splat import Splatter
from ..system.allowed_roots import AllowedRoots
from ..training import loop
from ..training.settings import PairSettings, RunConfig, TrainSettings
from ..vae import Vae, VaeFingerprint
from ..views import Views
from .doctor import build_doctor_report
from .frames import write_frames
from .terminal import open_progress_bar

log = logging.getLogger("splatent")

_DEMO_FRAME_COUNT = 96


def run_demo(arguments: Namespace) -> None:
    output_directory = arguments.out
    backend = _select_backend(arguments)
    policy = WritePolicy("demo", arguments.overwrite)
    with open_progress_bar("Photos") as progress:
        views = render_demo_views(progress=progress)
    files = [*list_project_files(views, output_directory / "capture"), output_directory / "scene.safetensors"]
    video = output_directory / "flythrough.mp4"
    frames = (output_directory / "frames" / f"{index:05d}.png" for index in range(_DEMO_FRAME_COUNT))
    require_writable_outputs(
        [*files, *frames, video, output_directory / "still.png", output_directory / "still.latent"], policy
    )
    with claim_outputs(files, policy):
        write_colmap(views, output_directory / "capture")
        with open_progress_bar("Fit") as progress:
            scene = fitting.fit(views, backend, "fast", progress=progress)
        save_scene(scene, output_directory / "scene.safetensors")
    splatter, path = Splatter(scene, backend), camera_path(scene, "orbit", _DEMO_FRAME_COUNT)
    # A CPU takes seconds to pass one frame through the VAE, so the video is rendered without it.
    write_frames(Renderer(splatter), path, output_directory / "frames", policy, video)
    log.info("Wrote %s", video)
    if vae := _load_vae(arguments):
        renderer = Renderer(splatter, RenderOptions(vae=vae, decode=True))
        write_frames(renderer, replace(path[0], names=("still",)), output_directory, policy)
        log.info("Wrote %s, and its decoded image", output_directory / "still.latent")


def run_inspect(arguments: Namespace) -> None:
    try:
        views = _load_source(arguments.source, arguments)
        cameras, point_count = views.cameras, len(views.points)
    except NoPhotosError as error:
        if not error.is_camera_path:
            raise
        cameras, point_count = error.cameras, 0
    if arguments.json:
        entries = [
            {"name": camera.names[0], "width": camera.size[0], "height": camera.size[1]}
            | {"K": camera.K[0].tolist(), "world_to_camera": camera.world_to_camera[0].tolist()}
            for camera in cameras
        ]
        print(json.dumps({"points": point_count, "views": entries}))
        return
    print(f"{len(cameras)} views, {point_count} points")
    for camera in cameras:
        position = " ".join(f"{value:.4g}" for value in camera.centres[0].tolist())
        print(f"{camera.names[0]}: {camera.size[0]}x{camera.size[1]} px, focal {camera.K[0, 0, 0]:.1f}, at {position}")


def run_fit(arguments: Namespace) -> None:
    require_replaceable(arguments.out)
    with claim_outputs([arguments.out], WritePolicy.from_source(arguments.source, arguments.overwrite)):
        views = _load_source(arguments.source, arguments)
        fitting.require_fittable(views, str(arguments.source))
        if arguments.mask:
            views = mask_views(views, read_mask(arguments.mask, views.cameras.most_common_size)[None, ..., 0], "keep")
        backend = _select_backend(arguments)
        scene = _encode_and_fit(views, _load_vae(arguments), backend, arguments)
        save_scene(scene, arguments.out)
    log.info("Wrote %s: %d views, %d Gaussians", arguments.out, len(views), len(scene.gaussians))


def run_erase(arguments: Namespace) -> None:
    require_replaceable(arguments.out)
    scene, backend = load_scene(arguments.scene), _select_backend(arguments)
    cameras = scene.views.merge_extra_views().cameras
    names, files = zip(*arguments.mask, strict=True)
    if unknown_names := set(names) - set(cameras.names):
        raise SplatentError(f"{arguments.scene} has no view {min(unknown_names)}. Its first is {cameras.names[0]}.")
    cameras = cameras[[cameras.names.index(name) for name in names]]
    masks = [
        read_mask(Path(file), size)[None, None, ..., 0] / 255 for file, size in zip(files, cameras.sizes, strict=True)
    ]
    stacked_masks = torch.cat([resize_images(mask, cameras.sizes[0])[0] for mask in masks])
    with claim_outputs([arguments.out], WritePolicy.from_source(arguments.scene, arguments.overwrite)):
        vae = _load_vae(arguments) if scene.views.encoding else None
        if vae:  # The photos are encoded again below, so no warning about dropped latents is needed.
            scene.encoding.vae.require_same_space(VaeFingerprint.from_vae(vae), "the scene")
            scene = replace(scene, views=replace(scene.views, encoding=None), latent_features=None)
        with open_progress_bar("Erase") as progress:
            scene = erase_object(scene, cameras, stacked_masks, backend, progress)
        if vae:
            with open_progress_bar("Encode") as progress:
                scene = encode_scene(scene, vae, backend, progress)
        save_scene(scene, arguments.out)
    log.info("Wrote %s: %d Gaussians", arguments.out, len(scene.gaussians))


def run_render(arguments: Namespace) -> None:
    framing, fps = Framing(arguments.width, arguments.height, arguments.fov), float(DEFAULT_FPS)
    scene, video = _load_scene_or_splat(arguments), arguments.motion and arguments.out / f"{arguments.motion}.mp4"
    if arguments.motion == "source":
        cameras, fps = stabilise_source_cameras(scene, arguments.smoothing, arguments.smoothing > 0, framing)
    elif arguments.motion:
        cameras = camera_path(scene, arguments.motion, arguments.frames, framing, arguments.amount, arguments.loop)
    else:
        cameras = framing.reframe_cameras(load_cameras(arguments.cameras, scene.views.max_side))
        _require_no_photos(arguments.out, arguments.cameras, cameras)
        check_world_space(scene, cameras)
    backend = _select_backend(arguments)
    settings = PassSettings(arguments.fill, arguments.depth_range.replace("-", " "), arguments.near, arguments.far)
    renderer = Renderer(Splatter(scene, backend), replace(_load_render_options(arguments), settings=settings))
    policy = WritePolicy.from_source(arguments.scene, arguments.overwrite)
    write_frames(renderer, cameras, arguments.out, policy, video, arguments.passes, fps)
    log.info("Wrote %d frames to %s", len(cameras), arguments.out)


def run_evaluate(arguments: Namespace) -> None:
    image_paths = [arguments.out / "sheet.png", arguments.out / "spectrum.png"] if arguments.out else []
    policy = WritePolicy.from_source(arguments.scene, arguments.overwrite)
    require_writable_outputs(image_paths, policy)
    backend = _select_backend(arguments)
    if arguments.holdout:
        input_views, test_views = split_views(_load_source(arguments.scene, arguments), *arguments.holdout)
    else:
        scene = load_scene(arguments.scene)
        with open_progress_bar("Load") as progress:
            test_views = load_all_views(arguments.views, scene.views.max_side, progress)
        test_views = select_test_views(Splatter(scene, backend), test_views)
    if arguments.fid and len(test_views) < 2:
        raise SplatentError("--fid needs at least two test views.")
    options, scorer = _load_render_options(arguments), metrics.Scorer(choose_device(arguments.device))
    inception = metrics.load_fid() if arguments.fid else None
    if arguments.holdout:
        # Reference Refine needs no latents in the scene, but the spectrum plot shows them.
        needs_latents = options.refine != "reference" or arguments.preset == "paper" or arguments.out
        scene = _encode_and_fit(input_views, options.vae if needs_latents else None, backend, arguments)
    with open_progress_bar("Evaluate") as progress:
        result = evaluation.evaluate_views(Renderer(Splatter(scene, backend), options), test_views, scorer, progress)
    if inception is not None:
        results, photos = [view.image for view in result.views], [view.photo for view in result.views]
        result = replace(result, fid=metrics.compute_fid(inception, results, photos))
    print(json.dumps(result.as_json()) if arguments.json else result.as_text())
    if image_paths:
        with claim_outputs(image_paths, policy):
            write_photo(result.draw_comparison_sheet(), image_paths[0])
            if result.spectra:
                plot_spectra(result.spectra, image_paths[1])


def run_train(arguments: Namespace) -> None:
    device = choose_device(arguments.device)
    if ":" in arguments.device:
        raise SplatentError("Choose training's GPUs with `accelerate launch --gpu_ids`, not with --device.")
    pair_settings = PairSettings(arguments.inputs, arguments.preset, arguments.max_side, arguments.vae, arguments.seed)
    train_settings = TrainSettings(
        reference_count=arguments.references,
        base=arguments.base,
        from_scratch=tuple(arguments.from_scratch),
        lora_rank=arguments.lora_rank,
        learning_rate=arguments.learning_rate,
        lpips_weight=arguments.lpips_weight,
        rgb_weight=arguments.rgb_weight,
        precision=arguments.precision,
    )
    config = RunConfig(
        tuple(arguments.scenes),
        arguments.out,
        arguments.steps,
        pair_settings,
        train_settings,
        tuple(arguments.validate),
        arguments.cache,
        arguments.save_every,
        arguments.gradient_checkpointing,
    )
    with open_progress_bar("Train") as progress:
        loop.train_refiner(config, device.type == "cpu", arguments.backend, progress)


def run_export(arguments: Namespace) -> None:
    get_splat_format(arguments.out)  # An unknown suffix must fail before a long bake.
    if not arguments.bake and (arguments.max_gaussians or arguments.sh_degree != MAX_SH_DEGREE):
        raise SplatentError("--max-gaussians and --sh-degree need --bake.")
    scene = load_scene(arguments.scene)
    check_export_space(scene, arguments.space)
    with claim_outputs([arguments.out], WritePolicy.from_source(arguments.scene, arguments.overwrite)):
        gaussians = _bake_scene(scene, arguments) if arguments.bake else dilate_gaussians(scene)
        write_splats(to_export_space(scene, gaussians, arguments.space), arguments.out)
    log.info("Wrote %s: %d Gaussians", arguments.out, len(gaussians))


def run_doctor(arguments: Namespace) -> None:
    print(build_doctor_report(arguments.json))


HANDLERS = {
    "demo": run_demo,
    "inspect": run_inspect,
    "fit": run_fit,
    "erase": run_erase,
    "render": run_render,
    "evaluate": run_evaluate,
    "train": run_train,
    "export": run_export,
    "doctor": run_doctor,
}
"""Maps each subcommand name to its handler."""


def _load_scene_or_splat(arguments: Namespace) -> Scene:
    suffix = arguments.scene.suffix.lower()
    if suffix not in SPLAT_FORMATS:
        return load_scene(arguments.scene)
    if suffix != ".ply":
        return create_scene_from_splat(read_splats(arguments.scene), _select_backend(arguments))
    up, camera = read_ply_up_vector(arguments.scene), read_ply_camera(arguments.scene)
    return create_scene_from_splat(read_ply_splats(arguments.scene), _select_backend(arguments), up=up, camera=camera)


def _bake_scene(scene: Scene, arguments: Namespace) -> Gaussians:
    backend = _select_backend(arguments)
    with open_progress_bar("Bake") as progress:
        return bake_splat(scene, backend, arguments.bake, arguments.max_gaussians, arguments.sh_degree, progress)


def _require_no_photos(output_directory: Path, source: Path, cameras: Cameras) -> None:
    """Raise if frames would be written to a directory that contains the photos of `source`."""
    source_directory = source if source.is_dir() else source.parent
    finder = ImageFinder(source_directory, AllowedRoots(), MAX_PIXELS)
    frame_directories = {output_directory.resolve() / PurePosixPath(name).parent for name in cameras.names}
    photo_directories = (photo.parent.resolve() for name in cameras.names for photo in finder.find_copies(name))
    if not frame_directories.isdisjoint(photo_directories):
        raise SplatentError(
            f"{output_directory} contains the source photos, so frames cannot be written there. Choose another --out."
        )


def _select_backend(arguments: Namespace) -> Backend:
    return choose_backend(arguments.device, arguments.backend)


def _load_vae(arguments: Namespace) -> Vae | None:
    return None if arguments.vae == "none" else DiffusersVae(arguments.vae, choose_device(arguments.device))


def _load_render_options(arguments: Namespace) -> RenderOptions:
    refine = arguments.refine or ("grid" if arguments.refiner else "reference")
    if (refine == "grid") != bool(arguments.refiner):
        raise SplatentError("--refine grid needs --refiner FILE, and other --refine modes do not accept it.")
    denoiser = None
    if arguments.refiner:
        denoiser = DiffusersDenoiser.from_checkpoint(arguments.refiner, arguments.base, choose_device(arguments.device))
    return RenderOptions(
        refine, _load_vae(arguments), denoiser, arguments.references, arguments.input_gain, decode=True
    )


def _load_source(source: Path, arguments: Namespace) -> Views:
    with open_progress_bar("Load") as progress:
        return load_views(
            source, arguments.max_side, None, progress, arguments.max_views, arguments.start_time, arguments.end_time
        )


def _encode_and_fit(views: Views, vae: Vae | None, backend: Backend, arguments: Namespace) -> Scene:
    depth_priors = arguments.depth and read_depth_directory(arguments.depth, views.merge_extra_views().cameras)
    if vae is not None:
        with open_progress_bar("Encode") as progress:
            views = views.encode_latents(vae, progress)
    with open_progress_bar("Fit") as progress:
        return fitting.fit(
            views, backend, arguments.preset, arguments.seed, progress, depth_priors, arguments.keep_moving
        )

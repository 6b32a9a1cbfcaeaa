"""Draw the README's animation and the workflows' thumbnails from the demo scene."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from splatent_core.bake.baking import bake_splat
from splatent_core.cameras import Cameras
from splatent_core.demo import render_demo_views, trace_depth
from splatent_core.direct.dome import create_camera_dome
from splatent_core.direct.framing import Framing
from splatent_core.direct.move import Move, camera_move
from splatent_core.direct.nearest_photos import select_nearest_photos
from splatent_core.direct.plot import plot_top_view
from splatent_core.direct.subject import set_subject
from splatent_core.fit.fitting import fit
from splatent_core.fit.imported import create_scene_from_splat
from splatent_core.fit.single_photo import create_scene_from_photo
from splatent_core.frames import Frame
from splatent_core.media.depth_maps import create_view_from_depth_map
from splatent_core.motions import camera_path
from splatent_core.ops.images import resize_images, to_float, to_uint8
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.renderer import Renderer, RenderOptions
from splatent_core.scene import Scene
from splatent_core.splat import Splatter

ROOT = Path(__file__).resolve().parents[1]


def render_frames(
    scene: Scene, cameras: Cameras, refine: str = "reference", passes: tuple[str, ...] = ()
) -> list[Frame]:
    renderer = Renderer(Splatter(scene, choose_backend("cpu")), RenderOptions(refine))
    return [frame for batch in renderer.render_batches(cameras, passes) for frame in batch]


def join_halves(left: Tensor, right: Tensor) -> Tensor:
    middle = left.shape[2] // 2
    return torch.cat([left[..., :middle], right.expand_as(left)[..., middle:]], 2)


def tile_images(images: list[Tensor], column_count: int) -> Tensor:
    """Return a grid of the (3, H, W) `images` that is W wide."""
    height, width = images[0].shape[1:]
    tiles = resize_images(torch.stack(images), (width // column_count, height // column_count))
    return torch.cat([torch.cat(list(row), 2) for row in tiles.split(column_count)], 1)


def fill_holes_with_grey(frame: Frame) -> Tensor:
    return frame.image.masked_fill(frame.holes > 0, 0.5)


def draw_animation(scene: Scene) -> None:
    frames = render_frames(scene, camera_move(scene, Move(orbit=360, easing="linear"), 61, 0, Framing(360))[range(60)])
    first, *rest = (Image.fromarray(to_uint8(frame.image).numpy()) for frame in frames)
    first.save(ROOT / "docs/orbit.webp", save_all=True, append_images=rest, duration=80, loop=0, quality=30)


def draw_scene_thumbnails(scene: Scene) -> dict[str, Tensor]:
    orbit, wide_camera = camera_path(scene, "orbit", 7), camera_path(scene, "orbit", 1, Framing(fov=75))
    frames, (wide,) = render_frames(scene, orbit, passes=("depth",)), render_frames(scene, wide_camera)
    images, depths = [frame.image for frame in frames], [frame.passes["depth"].expand(3, -1, -1) for frame in frames]
    top_view = to_float(plot_top_view(scene, camera_path(scene, "orbit", 12, amount=0.3)))
    shaken = torch.stack([images[4].roll(shift, (1, 2)) for shift in ((0, 0), (5, -7), (-6, 4))]).mean(0)
    repair, photo = fill_holes_with_grey(wide), select_nearest_photos(scene, wide_camera).movedim(-1, 1)
    inset_width, inset_height = (side // 3 for side in orbit.size)
    repair[:, -inset_height:, -inset_width:] = resize_images(photo, (inset_width, inset_height))[0]
    return {
        "quick_start": images[0],
        "paper": join_halves(render_frames(scene, orbit[2], "none")[0].image, images[2]),
        "phone_video": resize_images(top_view[None], (orbit.size[1],) * 2)[0],
        "stabilise": join_halves(shaken, images[4]),
        "few_photos": join_halves(depths[4], images[4]),
        "reshoot": images[6],
        "img2img_depth": join_halves(images[1], depths[1]),
        "inpaint_holes": wide.image.lerp(torch.tensor([1, 0.2, 0.6])[:, None, None], 0.7 * wide.holes),
        "repair_frame": repair,
        "restyle": join_halves(images[3], (images[3].flip(0) * 4).round() / 4),
        "frame_a_shot": images[5],
    }


def draw_single_photo_thumbnails(scene: Scene) -> dict[str, Tensor]:
    geometry = {"image": scene.views.photos[3][None] / 255, "depth": trace_depth(scene.views.cameras[3])[None]}
    scene = create_scene_from_photo(*create_view_from_depth_map(geometry, 640))
    images = list(map(fill_holes_with_grey, render_frames(scene, camera_move(scene, Move(orbit=20), 4))))
    return {"one_photo_move": images[-1], "uni3c": tile_images(images, 2)}


def draw_export_thumbnails(scene: Scene) -> dict[str, Tensor]:
    backend = choose_backend("cpu")
    subject = set_subject(Splatter(scene, backend), None, None, (1.0, 1.0, 1.0), shadow=0.6)
    turntable = render_frames(subject, camera_path(subject, "orbit", 3), passes=("normals",))
    baked = create_scene_from_splat(bake_splat(scene, backend, "draft"), backend)
    camera = scene.space.to_local_cameras(scene.views.cameras[9])
    normals = turntable[1].passes["normals"].lerp(torch.ones(1), 1 - torch.as_tensor(turntable[1].alpha))
    return {
        "turntable": turntable[0].image,
        "blender": join_halves(turntable[1].image, normals),
        "baked_splat": render_frames(baked, camera, "none")[0].image,
        "data_set": tile_images([frame.image for frame in render_frames(scene, create_camera_dome(scene, 9, 1)[0])], 3),
    }


def main() -> None:
    scene = fit(render_demo_views(), choose_backend("cpu"))
    draw_animation(scene)
    for draw_thumbnails in (draw_scene_thumbnails, draw_single_photo_thumbnails, draw_export_thumbnails):
        for name, image in draw_thumbnails(scene).items():
            Image.fromarray(to_uint8(image).numpy()).save(ROOT / f"workflows/splatent_{name}.jpg", quality=80)


if __name__ == "__main__":
    main()

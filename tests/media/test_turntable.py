"""Detection of a fixed camera, and the silhouettes of what moves in front of it."""

import torch

from splatent_core.media.turntable import find_static_background


def find_background(frames):
    return find_static_background(frame.clone for frame in frames)


def paste_moving_square(background, gains=(1,) * 8):
    """Return frames with a square of changing noise that moves to the right, and its masks."""
    generator, masks = torch.Generator().manual_seed(0), torch.zeros(len(gains), *background.shape[:2], 1, dtype=bool)
    for index, mask in enumerate(masks):
        mask[30:70, 30 + 8 * index : 70 + 8 * index] = True
    noise = torch.randint(256, (len(gains), *background.shape), generator=generator)
    return (noise.where(masks, background) * torch.tensor(gains).view(-1, 1, 1, 1)).byte(), masks[..., 0]


def test_silhouettes_follow_the_object_despite_exposure_changes(views):
    frames, masks = paste_moving_square(views.photos[0], (1, 0.9, 0.85, 1) * 2)
    background = find_background(frames)
    for frame, expected in zip(frames, masks, strict=True):
        actual = background.add_alpha(frame)[..., 3] > 127
        assert (actual != expected).sum() < 0.1 * expected.sum()


def test_moving_camera_is_rejected_without_reading_all_frames(views):
    readers = iter([photo.clone for photo in views.photos])
    assert find_static_background(readers) is None and len(list(readers)) == len(views) - 2


def test_uniform_background_and_still_scene_are_kept(views):
    assert find_background(paste_moving_square(0 * views.photos[0])[0]) is None
    assert find_background([views.photos[0]] * 8) is None

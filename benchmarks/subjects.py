"""An isolated subject's alpha against its ray-traced silhouette, from new cameras. Prints a Markdown table."""

import time
from argparse import ArgumentParser

import torch
from scipy import ndimage
from subject_scenes import (
    HELD_OUT_SEEDS,
    TUNING_SEEDS,
    create_subject_test_cameras,
    trace_subject_alpha,
    trace_subject_capture,
)
from torch import Tensor

from splatent_core.direct.subject import set_subject
from splatent_core.fit.fitting import fit
from splatent_core.raster.backends import choose_backend
from splatent_core.refine.warp import ReferenceRefiner
from splatent_core.scene import Scene
from splatent_core.splat import Splatter

MASK_COUNTS = {"none": 0, "one": 1, "each": None}


def measure_isolation(scene: Scene, masks: Tensor | None, expected: Tensor) -> str:
    """Return a row's cells. `masks` are of the first views, and `expected` is the test cameras' (N, H, W) true alpha.

    IoU is the sum of the smaller alpha over that of the larger. A stray island is a connected part of alpha over one
    half that does not touch the true subject.
    """
    backend, start_time = choose_backend(), time.process_time()
    cameras = None if masks is None else scene.views.cameras[range(len(masks))]
    scene = set_subject(Splatter(scene, backend), cameras, masks, (1.0, 1.0, 1.0))
    seconds = time.process_time() - start_time
    frames = ReferenceRefiner(Splatter(scene, backend)).frames(create_subject_test_cameras())
    actual = torch.stack([frame.alpha.cpu() for frame in frames if frame.alpha is not None])
    ious, island_count = actual.minimum(expected).sum((1, 2)) / actual.maximum(expected).sum((1, 2)), 0
    for alpha, true_alpha in zip(actual.numpy(), expected.numpy(), strict=True):
        labels, count = ndimage.label(alpha > 0.5)
        island_count += count - len(set(labels[true_alpha > 0].tolist()) - {0})
    return f"{ious.mean():.3f} | {ious.min():.3f} | {island_count} | {seconds:.0f}"


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="use the tuning scenes instead of the held-out scenes")
    parser.add_argument("--masks", nargs="+", choices=MASK_COUNTS, default=["none"], help="the photos that get a mask")
    arguments = parser.parse_args()
    print("| scene | masks | IoU | worst frame | stray islands | CPU seconds |", "|---" * 6 + "|", sep="\n")
    for seed in TUNING_SEEDS if arguments.tuning else HELD_OUT_SEEDS:
        scene = fit(trace_subject_capture(seed), choose_backend())
        expected = torch.stack([trace_subject_alpha(seed, camera) for camera in create_subject_test_cameras()])
        for name in arguments.masks:
            masks = [trace_subject_alpha(seed, camera) for camera in list(scene.views.cameras)[: MASK_COUNTS[name]]]
            print(f"| {seed} | {name} | {measure_isolation(scene, torch.stack(masks) if masks else None, expected)} |")

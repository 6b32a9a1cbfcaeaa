"""The structure-from-motion solver. It runs as a child process, because pycolmap replaces signal handlers and cannot
be cancelled. It must not import torch, which would slow its start.

Inputs, in the working directory:

- `images/` and, optionally, `masks/` with the same file names.
- `job.json`: per image, `names`, `sizes` (width, height), `lenses` (equal values share intrinsics), `models`
  (COLMAP's camera model) and `durations` (the seconds of footage that it represents). The keyframes of `clips`
  come first, in order. Each clip has `keys`, the frame index of each keyframe, and `numbers` and `seconds`, each
  frame's source number and timestamp.
- `tracks_N.npz`, if clip N is continuous: the `counts` of points per frame, and the concatenated `tracks` (IDs) and
  `points` (pixels).

Outputs, in `model/`: a COLMAP model and `report.json`. Its keys are `placed` (indices of registered images) and, where
they apply, `dropped` (reason by image index), `zooms`, `fisheye`, `timeline` (the index of the clip with the longest
registered duration), `frames` (camera by frame index of that clip) and `refusal` (an error code). In the model, a
panorama has a placeholder pinhole camera that faces its centre.
"""

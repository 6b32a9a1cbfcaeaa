"""A grid of captioned thumbnails."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

_CELL_SIDE = 480
_CAPTION_HEIGHT = 20

Cell = tuple[str, Tensor]
"""A caption and an (H, W, 3) uint8 image."""


def draw_comparison_sheet(rows: Sequence[Sequence[Cell]]) -> Tensor:
    """Return the grid as an (H, W, 3) uint8 image."""
    thumbnails = [[Image.fromarray(pixels.numpy()) for _, pixels in row] for row in rows]
    for row in thumbnails:
        for image in row:
            image.thumbnail((_CELL_SIDE, _CELL_SIDE))
    width = max(image.width for row in thumbnails for image in row)
    height = max(image.height for row in thumbnails for image in row) + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (width * len(rows[0]), height * len(rows)), "#202020")
    draw = ImageDraw.Draw(sheet)
    for y, (cells, images) in enumerate(zip(rows, thumbnails, strict=True)):
        for x, ((caption, _), image) in enumerate(zip(cells, images, strict=True)):
            draw.text((x * width + 4, y * height + 3), " ".join(caption.split()), "white", font_size=12)
            sheet.paste(image, (x * width, y * height + _CAPTION_HEIGHT))
    return torch.from_numpy(np.array(sheet))

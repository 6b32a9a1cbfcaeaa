"""Reader for LLFF's poses_bounds.npy, which has one row per photo, sorted by name."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch

from ...errors import SplatentError
from .capture import Capture, ViewRecord, report_parse_errors
from .finder import ImageFinder


def read_llff(file: Path, finder: ImageFinder) -> Capture:
    with report_parse_errors(file):
        try:
            table = np.lib.format.open_memmap(file, "r")  # A damaged header cannot cause a large allocation.
        except TokenError as error:
            raise ValueError("its header is damaged") from error
        if table.ndim != 2 or table.shape[1] != 17:
            raise ValueError(f"its shape is {table.shape}, expected (photo count, 17)")
        names = finder.list_photo_names() or [f"{index:05d}" for index in range(len(table))]
        if len(names) != len(table):
            raise SplatentError(f"{file} has {len(table)} poses, but there are {len(names)} photos.")
        records = []
        for name, row in zip(names, torch.tensor(np.array(table[:, :15], np.float64)), strict=True):
            down, right, back, centre, intrinsics = row.view(3, 5).T
            height, width, focal = intrinsics.tolist()
            pose = torch.stack([right, down, -back, centre], 1)
            records.append(ViewRecord(name, (round(width), round(height)), (focal, focal, width / 2, height / 2), pose))
    return Capture(file, records)

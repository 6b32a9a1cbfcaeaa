"""Inputs of the speed benchmark: ray-traced captures, and a refiner of SD-Turbo's size with random weights."""

from pathlib import Path
from typing import NamedTuple

import torch
from refiner import SD_TURBO

from splatent_core.demo import IMAGE_SIZE, create_demo_cameras, render_views
from splatent_core.formats.captures.colmap import write_colmap
from splatent_core.hub.unet import create_unet
from splatent_core.refine.weights import PROMPT_WIDTH, write_refiner


class Case(NamedTuple):
    view_count: int
    max_side: int

    @property
    def name(self) -> str:
        return f"{self.view_count} views, {self.max_side} px"

    @property
    def frame_counts(self) -> tuple[int, int]:
        return 1, 240 if self.max_side <= 960 else 24

    def ensure_capture(self, directory: Path) -> Path:
        if not (directory / self.name).exists():
            cameras = create_demo_cameras(max(self.view_count, 30), phase=0.25)[range(self.view_count)]
            cameras = cameras.scale_resolution(self.max_side / IMAGE_SIZE[0]).crop_to_multiple(8)
            write_colmap(render_views(cameras, self.max_side), directory / self.name)
        return directory / self.name


SMALL_CASE, TYPICAL_CASE = Case(5, 480), Case(30, 960)
CASES = SMALL_CASE, TYPICAL_CASE, Case(30, 1920), Case(300, 480)


def ensure_refiner_file(directory: Path) -> Path:
    if not (path := directory / "refiner.safetensors").exists():
        write_refiner(create_unet(SD_TURBO).state_dict(), torch.zeros(1, 77, PROMPT_WIDTH), path)
    return path

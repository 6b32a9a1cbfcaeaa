"""Backends with injected faults. They are in a module so that the self-test's child process can import them."""

import ctypes
import time
from dataclasses import replace

import torch

from splatent_core.raster.cpu.backend import NumbaBackend
from splatent_core.raster.reference import composite as reference
from splatent_core.raster.reference.backend import Backend
from splatent_core.raster.reference.steps import StepRunner

REFERENCE_BACKEND = Backend("planted", torch.device("cpu"))


def load_crashing_backend(progress=None):
    return replace(REFERENCE_BACKEND, composite=lambda splats, features: ctypes.memset(1, 0, 1))


def load_hanging_backend(progress=None):
    return replace(REFERENCE_BACKEND, composite=lambda splats, features: time.sleep(3_600))


def load_wrong_gradient_backend(progress=None):
    """The forward pass is correct and gradients are halved, which Adam's normalization would hide in a fit."""

    def composite(splats, features):
        halved = splats.gaussians2d.lerp(splats.gaussians2d.detach(), 0.5)
        return reference.composite_splats(replace(splats, gaussians2d=halved), features)

    return replace(REFERENCE_BACKEND, composite=composite)


def load_wrong_single_channel_backend(progress=None):
    return replace(
        REFERENCE_BACKEND,
        composite=lambda splats, features: reference.composite_splats(
            splats, features * (1 + (features.shape[1] == 1))
        ),
    )


class SkippingRunner(StepRunner):
    """Simulates a captured CUDA graph whose replay does nothing."""

    def run_step(self, *arguments):
        if self._first_progress:
            super().run_step(*arguments)


class SkippingBackend(Backend):
    def create_step_runner(self, progress):
        return SkippingRunner(progress)


def load_skipping_backend(progress=None):
    return SkippingBackend("planted", REFERENCE_BACKEND.device)


def load_out_of_memory_backend(progress=None):
    raise torch.OutOfMemoryError("CUDA out of memory")


def load_correct_backend(progress=None):
    return NumbaBackend(name="right")

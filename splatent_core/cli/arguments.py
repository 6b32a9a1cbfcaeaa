"""Commands and flags."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from ..bake.presets import MAX_SH_DEGREE, QUALITIES
from ..direct.stabilise import DEFAULT_SMOOTHING
from ..direct.upright import EXPORT_SPACES
from ..fit.presets import DEFAULT_PRESET, PRESETS
from ..hub import DEFAULT_BASE, DEFAULT_VAE
from ..measure.holdout import DEFAULT_HOLDOUT_COUNTS
from ..motions import DEFAULT_FRAME_COUNT, MOTIONS
from ..raster.backends import BACKEND_NAMES
from ..refine.grid import DEFAULT_REFERENCE_COUNT, GRID_LAYOUTS
from ..refine.passes import DEPTH_RANGES, FILL_MODES, PASS_NAMES
from ..refine.renderer import REFINE_MODES
from ..training.settings import PairSettings, RunConfig, TrainSettings
from ..views import DEFAULT_MAX_SIDE, MIN_SIDE


def _require_min[Number: (int, float)](minimum: Number) -> Callable[[str], Number]:
    """Return an argparse type for finite numbers that have the type of `minimum` and are no smaller."""

    def parse_number(text: str) -> Number:
        try:
            value = type(minimum)(text)
        except ValueError:  # argparse's own message would contain this function's name.
            raise ArgumentTypeError(f"invalid number value: {text!r}") from None
        if not minimum <= value < math.inf:
            raise ArgumentTypeError(f"{text} is not {minimum} or more")
        return value

    return parse_number


def _parse_holdout(text: str) -> tuple[str, int]:
    protocol, _, count = text.partition(":")
    if protocol not in DEFAULT_HOLDOUT_COUNTS or not (count or "0").isdecimal():
        raise ArgumentTypeError(f"{text!r} is not every[:N] or farthest[:N]")
    return protocol, int(count or DEFAULT_HOLDOUT_COUNTS[protocol])


def _add_max_side_flag(parser: ArgumentParser) -> None:
    text = "shrink photos to this longer side (default %(default)s)"
    parser.add_argument("--max-side", type=_require_min(MIN_SIDE), default=DEFAULT_MAX_SIDE, metavar="N", help=text)


def _add_source_flags(parser: ArgumentParser) -> None:
    for flag, text in ("--start-time", "skip a video before this second"), ("--end-time", "and after this second"):
        parser.add_argument(flag, type=_require_min(0.0), default=0.0, metavar="S", help=text)
    text = "keep this many diverse views (default: 500 posed ones, 150 photos or 40 video frames)"
    parser.add_argument("--max-views", type=_require_min(0), default=0, metavar="N", help=text)


def _add_motion_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--frames", type=_require_min(1), default=DEFAULT_FRAME_COUNT, metavar="N", help="default %(default)s")
    for side in ("--width", "--height"):
        add(side, type=_require_min(0), default=0, metavar="N", help="default: the photos'")
    add("--fov", type=_require_min(0.0), default=0.0, metavar="DEGREES", help="across the shorter side")
    add("--amount", type=_require_min(0.0), default=1.0, metavar="X", help="how far to move (default 1)")
    add("--smoothing", type=_require_min(0.0), default=DEFAULT_SMOOTHING, metavar="X", help="of `source`, in seconds")
    add("--loop", action="store_true", help="end where the motion began")


def _add_pass_flags(parser: ArgumentParser) -> None:
    add, ranges = parser.add_argument, [name.replace(" ", "-") for name in DEPTH_RANGES]
    add("--passes", choices=PASS_NAMES, nargs="+", default=[], help="also write these, each into its own subdirectory")
    add("--fill", choices=FILL_MODES, default=FILL_MODES[0], help="what holes show (default %(default)s)")
    add("--depth-range", choices=ranges, default=ranges[0], help="what depth is scaled to (default %(default)s)")
    for flag, shade in (("--near", "white"), ("--far", "black")):
        add(flag, type=_require_min(0.0), default=0.0, metavar="X", help=f"the depth that is {shade}; 1 is typical")


def _add_compute_flags(parser: ArgumentParser) -> None:
    text = "a hub name, a directory or `none` (default %(default)s)"
    parser.add_argument("--vae", default=DEFAULT_VAE, metavar="NAME", help=text)
    _add_device_flags(parser)


def _add_device_flags(parser: ArgumentParser) -> None:
    text = "cpu, cuda, cuda:1, mps, ... (default: a GPU for the models, and whichever is faster for the geometry)"
    parser.add_argument("--device", default="auto", help=text)
    parser.add_argument(
        "--backend",
        choices=BACKEND_NAMES,
        default="auto",
        help="for the geometry (default: cuda if it works, else numba)",
    )


def _add_fit_flags(parser: ArgumentParser, preset: str = DEFAULT_PRESET) -> None:
    parser.add_argument("--preset", choices=PRESETS, default=preset, help="default %(default)s")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    _add_max_side_flag(parser)


def _add_grid_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--base", default=DEFAULT_BASE, metavar="NAME", help="a hub name or a directory (%(default)s)")
    parser.add_argument(
        "--references", type=int, choices=GRID_LAYOUTS, default=DEFAULT_REFERENCE_COUNT, help="in a grid"
    )


def _add_refine_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--refine", choices=REFINE_MODES, help="default: grid with --refiner, and otherwise reference")
    parser.add_argument("--refiner", type=Path, metavar="FILE", help="the authors' checkpoint, or one from `train`")
    parser.add_argument("--input-gain", type=_require_min(0.0), default=0.0, metavar="X", help="default 0: calibrate")
    _add_grid_flags(parser)


def _add_training_flags(parser: ArgumentParser) -> None:
    add, defaults = parser.add_argument, TrainSettings()
    add("scenes", type=Path, nargs="+", metavar="SOURCE")
    add("--out", type=Path, required=True, metavar="DIR", help="a run that is already there resumes")
    add("--steps", type=_require_min(1), default=100_000, metavar="N", help="default %(default)s")
    add("--validate", type=Path, nargs="+", default=[], metavar="SOURCE", help="scenes to score and render")
    add(
        "--inputs",
        type=_require_min(2),
        default=PairSettings.input_count,
        metavar="N",
        help="views in each fit (%(default)s)",
    )
    add("--cache", type=Path, metavar="DIR", help="where pairs are kept (default: pairs, under --out)")
    add(
        "--save-every",
        type=_require_min(1),
        default=RunConfig.checkpoint_interval,
        metavar="N",
        help="steps (%(default)s)",
    )
    add("--lora-rank", type=_require_min(0), default=0, metavar="N", help="default 0: tune the whole UNet")
    add("--from-scratch", type=int, nargs="+", default=[], metavar="WIDTH", help="a new UNet, such as 64 128")
    for flag, default in (
        ("--learning-rate", defaults.learning_rate),
        ("--lpips-weight", defaults.lpips_weight),
        ("--rgb-weight", defaults.rgb_weight),
    ):
        add(flag, type=_require_min(0.0), default=default, metavar="X", help="default %(default)s")
    add("--precision", choices=("bf16", "fp32"), default=defaults.precision, help="default %(default)s")
    add("--gradient-checkpointing", action="store_true", help="less memory, more time")
    _add_fit_flags(parser, PairSettings.preset)
    _add_grid_flags(parser)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("splatent", description="Photos in, sharp VAE latents from any camera out.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="fit the built-in scene and fly around it")
    demo.add_argument("--out", type=Path, default=Path("splatent-demo"), metavar="DIR")

    inspect = commands.add_parser("inspect", help="show the cameras as a fit gets them")
    inspect.add_argument("source", type=Path, metavar="SOURCE")
    _add_max_side_flag(inspect)

    fit = commands.add_parser("fit", help="make a scene from photos, a video or a zip")
    fit.add_argument("source", type=Path, metavar="SOURCE")
    fit.add_argument("--out", type=Path, required=True, metavar="SCENE")
    fit.add_argument("--mask", type=Path, metavar="FILE", help="one mask for all views: black is left out")
    _add_fit_flags(fit)

    erase = commands.add_parser("erase", help="remove a masked object from a scene and its photos")
    erase.add_argument("scene", type=Path, metavar="SCENE")
    text = "a view's name, and an image that is white on the object; repeat it for more views"
    erase.add_argument("--mask", nargs=2, action="append", required=True, metavar=("VIEW", "FILE"), help=text)
    erase.add_argument("--out", type=Path, required=True, metavar="SCENE")

    render = commands.add_parser("render", help="write images and latents of a scene")
    render.add_argument("scene", type=Path, metavar="SCENE", help="or a splat PLY")
    targets = render.add_mutually_exclusive_group(required=True)
    targets.add_argument("--cameras", type=Path, metavar="SOURCE", help="in the scene's world space")
    targets.add_argument("--motion", choices=[*MOTIONS, "source"], help="source is the video's own move")
    _add_motion_flags(render)
    render.add_argument("--out", type=Path, required=True, metavar="DIR")
    _add_pass_flags(render)
    _add_refine_flags(render)

    evaluate = commands.add_parser("evaluate", help="score a scene against photos that it has not seen")
    evaluate.add_argument("scene", type=Path, metavar="SCENE", help="with --holdout, a SOURCE to split and fit")
    tests = evaluate.add_mutually_exclusive_group(required=True)
    tests.add_argument("--views", type=Path, metavar="SOURCE", help="in the scene's world space")
    text = "test on every Nth view (8), or on all but N farthest-point inputs (30)"
    tests.add_argument(
        "--holdout", type=_parse_holdout, nargs="?", const="every", metavar="every[:N]|farthest[:N]", help=text
    )
    evaluate.add_argument("--out", type=Path, metavar="DIR", help="write a comparison sheet and a latent spectrum")
    evaluate.add_argument("--fid", action="store_true", help="also measure FID")
    _add_refine_flags(evaluate)
    _add_fit_flags(evaluate)

    train = commands.add_parser("train", help="train a grid refiner")
    _add_training_flags(train)

    export = commands.add_parser("export", help="write a scene as a splat file")
    export.add_argument("scene", type=Path, metavar="SCENE")
    export.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .ply, .spz or .glb file")
    export.add_argument("--bake", choices=QUALITIES, help="first train on at the photos' full size, for a sharp splat")
    text = "for --bake (default: set by the quality and the size of the capture)"
    export.add_argument("--max-gaussians", type=int, default=0, metavar="N", help=text)
    text = "of view-dependent colour, for --bake (default %(default)s)"
    export.add_argument("--sh-degree", type=int, choices=range(MAX_SH_DEGREE + 1), default=MAX_SH_DEGREE, help=text)
    text = "`source` lines up with the capture's own cameras (default %(default)s)"
    export.add_argument("--space", choices=EXPORT_SPACES, default="upright", help=text)
    _add_device_flags(export)

    doctor = commands.add_parser("doctor", help="test each backend, for a bug report")

    for command in (inspect, fit, evaluate):
        _add_source_flags(command)
    for command in (fit, evaluate):
        command.add_argument("--depth", type=Path, metavar="DIR", help="a depth model's maps, named like the views")
        command.add_argument("--keep-moving", action="store_true", help="do not mask moving objects and overlays")
    for command in (inspect, evaluate, doctor):
        command.add_argument("--json", action="store_true", help="print JSON")
    for command in (demo, fit, erase, render, evaluate, export):
        command.add_argument("--overwrite", action="store_true", help="replace results that another source made")
    for command in (demo, fit, erase, render, evaluate, train):
        _add_compute_flags(command)
    return parser

"""Reader for Agisoft Metashape's camera XML export."""

import logging
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from ...errors import SplatentError
from .capture import Capture, NoPosesError, ViewRecord, parse_matrix, report_parse_errors
from .finder import ImageFinder
from .lens import Lens


def read_metashape(file: Path, finder: ImageFinder) -> Capture:
    """Read the aligned cameras of the first chunk's largest component, in that component's coordinate frame."""
    with report_parse_errors(file):
        try:
            chunk = ElementTree.parse(file).find("chunk")
        except LookupError as error:
            raise ValueError(error) from error
        if chunk is None:
            raise NoPosesError(file)
        sensors = {sensor.get("id"): sensor for sensor in chunk.iterfind("sensors/sensor")}
        cameras = chunk.findall("cameras//camera")
        aligned = [c for c in cameras if c.findtext("transform") and c.get("enabled") not in ("false", "0")]
        component_sizes = Counter(camera.get("component_id") for camera in aligned)
        selected = [camera for camera in aligned if camera.get("component_id") == component_sizes.most_common(1)[0][0]]
        if 0 < len(selected) < len(cameras):
            message = "Splatent: skipped %d of %d cameras in %s, which are not aligned with the rest"
            logging.getLogger("splatent").warning(message, len(cameras) - len(selected), len(cameras), file.name)
        records = [
            _create_view_record(finder.resolve_name(c.attrib["label"], file), c, sensors[c.get("sensor_id")])
            for c in selected
        ]
    return Capture(file, sorted(records, key=lambda record: record.name))


def _create_view_record(name: str, camera: ElementTree.Element, sensor: ElementTree.Element) -> ViewRecord:
    calibration = min(sensor.iterfind("calibration"), key=lambda element: element.get("class") != "adjusted")
    model = calibration.get("type", "frame")
    if model not in ("frame", "fisheye"):
        raise SplatentError(f"The camera of {name} has the {model} lens model, which is not supported.")
    resolution = (calibration.findall("resolution") + sensor.findall("resolution"))[0]
    width, height = int(resolution.attrib["width"]), int(resolution.attrib["height"])
    values = {child.tag: float(child.text) for child in calibration if child.text and child.text.strip()}
    focal, cx, cy = values["f"], width / 2 + values.get("cx", 0), height / 2 + values.get("cy", 0)
    unsupported = [key for key in ("p3", "p4") if values.get(key)] + [e.tag for e in calibration.findall("corrections")]
    if unsupported:
        raise SplatentError(f"The lens of {name} has `{unsupported[0]}`, which is not supported. Align without it.")
    fx = focal + values.get("b1", 0)
    # Metashape's p1 and p2 are OpenCV's p2 and p1.
    swapped = {"p1": values.get("p2", 0), "p2": values.get("p1", 0), "skew": values.get("b2", 0) / fx}
    lens = Lens.from_parameters(values | swapped, model == "fisheye")
    pose = parse_matrix(camera.findtext("transform", "").split())
    return ViewRecord(name, (width, height), (fx, focal, cx, cy), pose, lens)

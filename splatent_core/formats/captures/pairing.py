"""Matching a camera file's view records to the photos on disk."""

import logging
from dataclasses import replace
from pathlib import Path

from ...errors import SplatentError
from .capture import Capture
from .finder import ImageFinder

log = logging.getLogger("splatent")


def match_photos(capture: Capture, finder: ImageFinder) -> Capture | None:
    """Return the capture without the records whose photo is missing, or None if all photos are missing.

    Logs a warning for records without a photo and for photos without a record.
    """
    records, names_by_path = [], dict[Path, str]()
    for record in capture.records:
        if copies := finder.find_copies(record.name):
            if copies[0] in names_by_path:
                raise SplatentError(
                    f"{capture.file} has two cameras for the photo {record.name}. Give each photo a name of its own."
                )
            names_by_path[copies[0]] = record.name
            records.append(record)
    if not records:
        return None
    names = set(names_by_path.values())
    if missing := [record.name for record in capture.records if record.name not in names]:
        message = "Splatent: skipped %d of %d cameras, whose photos are absent, such as %s"
        log.warning(message, len(missing), len(capture.records), missing[0])
    if unposed := [name for name in finder.list_photo_names() if finder.get_expected_path(name) not in names_by_path]:
        log.warning("Splatent: %d photos have no pose and were left out, such as %s", len(unposed), unposed[0])
    finder.require_masks_used([record.name for record in records if record.mask_path is None], len(records))
    return replace(capture, records=records)

"""Extraction of zipped captures."""

import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ...errors import SplatentError
from ...progress import Progress, track_progress
from ...system.allowed_roots import is_hidden, is_safe_relative_path

MAX_ENTRIES = 200_000
_UTF8_FLAG = 1 << 11
_MAX_COMPRESSION_RATIO, _RATIO_CHECK_MIN_BYTES = 50, 1 << 30
"""The compression ratio is limited only for archives that extract to more than this many bytes."""


def extract_zip(file: Path, output_directory: Path, progress: Progress) -> None:
    """Extract all entries but hidden ones. Sizes and paths are validated before anything is written."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
            extracted_size = sum(entry.file_size for entry in entries)
            max_size = max(_MAX_COMPRESSION_RATIO * file.stat().st_size, _RATIO_CHECK_MIN_BYTES)
            if len(entries) > MAX_ENTRIES or extracted_size > max_size:
                limits = f"{MAX_ENTRIES:,} files and {_MAX_COMPRESSION_RATIO} times its own size"
                contents = f"{len(entries):,} files and {extracted_size >> 20:,} MB"
                raise SplatentError(f"{file} unpacks to {contents}, past the limits of {limits}.")
            for entry in entries:
                if not is_safe_relative_path(entry.filename) or ":" in entry.filename:
                    raise SplatentError(f"{file} has the entry {entry.filename!r}, which leads outside it.")
            for entry in track_progress(entries, progress):
                parts = PureWindowsPath(_decode_entry_name(entry)).parts
                if not any(map(is_hidden, parts)):
                    output_directory.joinpath(*parts[:-1]).mkdir(parents=True, exist_ok=True)
                    with (
                        archive.open(entry) as input_stream,
                        output_directory.joinpath(*parts).open("wb") as output_stream,
                    ):
                        shutil.copyfileobj(input_stream, output_stream)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise SplatentError(
            f"{file} cannot be unpacked, as it is cut short, locked or damaged: {error}. Zip it again."
        ) from error


def _decode_entry_name(entry: zipfile.ZipInfo) -> str:
    """Return the entry's file name, decoded as UTF-8 if possible.

    macOS and `zip` write UTF-8 without setting the UTF-8 flag, and zipfile then decodes it as code page 437.
    """
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename

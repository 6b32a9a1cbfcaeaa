"""Constraints on image sizes."""

MAX_PIXELS = 250_000_000
"""The largest width × height of a photo, a video frame or a stored camera."""
SIDE_MULTIPLE = 8
"""Views are centre-cropped so that their width and height are multiples of this."""

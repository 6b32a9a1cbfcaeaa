"""Capture discovery, one reader per camera format, and undistortion of the posed photos."""

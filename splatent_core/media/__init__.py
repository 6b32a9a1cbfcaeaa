"""Decoding of photos, video, masks and depth maps, with colour conversion. Reads no camera files."""

"""Warp kernels and graph replay, and the gsplat compositor. Import these modules lazily: Warp is slow to load."""

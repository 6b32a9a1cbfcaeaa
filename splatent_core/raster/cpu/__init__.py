"""The numba backend: its kernels, SIMD type and thread pool. Import it lazily, because numba is slow to load.

`raster.reference` defines each operation in plain torch. Shapes use V for views, N for Gaussians and K for neighbouring
or reference views.
"""

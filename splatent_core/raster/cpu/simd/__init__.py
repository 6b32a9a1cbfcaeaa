"""A SIMD vector of 16 float32 lanes, as a numba type.

Splats are a few pixels wide, too short for LLVM to auto-vectorise a loop over them, so kernels use explicit vectors.
LLVM lowers each to the CPU's registers: one with AVX-512, two with AVX2, four with NEON. Scalars are broadcast in
arithmetic with vectors. No operation checks bounds.
"""

"""Gaussian rasterization and the other accelerated operations, with one implementation per backend."""

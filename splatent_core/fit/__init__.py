"""Fitting a scene of 3D Gaussians to posed views."""

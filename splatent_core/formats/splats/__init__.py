"""Readers and encoders for Gaussian splat files."""

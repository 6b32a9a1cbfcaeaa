"""Splatent: renders sharp VAE latents from any camera. docs/library.md documents the public API."""

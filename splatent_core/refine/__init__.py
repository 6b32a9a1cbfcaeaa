"""Rendering frames, and restoring their high-frequency detail from the input views."""

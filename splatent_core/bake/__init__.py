"""Bakes a scene into a stand-alone splat that is sharp at the photos' full size."""

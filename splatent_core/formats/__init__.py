"""Readers and writers of captures, splats, scenes and output files."""

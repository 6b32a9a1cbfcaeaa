"""Evaluation of a scene on held-out views."""

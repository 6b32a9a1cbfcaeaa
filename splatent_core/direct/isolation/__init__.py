"""Separates a subject from its surroundings, in the Gaussians and in every photo."""

"""Tensor operations that do not depend on cameras, views or scenes."""

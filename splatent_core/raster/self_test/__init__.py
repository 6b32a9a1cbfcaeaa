"""Comparing a backend's operations with the reference implementation, in a child process."""

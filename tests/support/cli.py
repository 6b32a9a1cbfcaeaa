"""Runs the command line in this process."""

from splatent_core.cli import main


def run_splatent(*arguments):
    return main([str(argument) for argument in arguments])

"""Definitions of the shipped workflows, by name."""

from . import captures, deliverables, diffusion, wan

PLANS = captures.PLANS | deliverables.PLANS | wan.PLANS | diffusion.PLANS

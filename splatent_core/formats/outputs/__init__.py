"""Writers for rendered and exported results, and the manifest that guards them against overwriting."""

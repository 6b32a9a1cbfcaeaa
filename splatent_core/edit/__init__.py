"""Operations on a fitted scene: repainting, colour grading, adding views, re-encoding and 3D-consistent noise."""

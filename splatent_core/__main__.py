import sys
from pathlib import Path

if not __package__:
    # Run by directory path, as ComfyUI's portable Python requires: its sys.path never has the working directory.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from splatent_core.cli import run  # Absolute, because a directory run has no parent package.

run()

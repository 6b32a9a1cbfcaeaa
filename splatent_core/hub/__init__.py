"""Models loaded with diffusers, for the CLI and the library. Nodes use ComfyUI's own and never import this."""

DEFAULT_VAE = "stabilityai/sd-vae-ft-mse"
DEFAULT_BASE = "stabilityai/sd-turbo"

"""A Hydra-composed PyTorch research template whose runs resume bit for bit."""

__version__ = "0.1.0"

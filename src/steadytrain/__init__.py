"""A Hydra-composed PyTorch research template whose runs resume bit for bit."""

import sys

from steadytrain._aliases import AliasFinder

__version__ = "0.1.0"

sys.meta_path.append(AliasFinder())

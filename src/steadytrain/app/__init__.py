"""The composition layer: with src/train.py and the tools, the only code that knows Hydra."""

"""From the command line and conf/, or from a saved run, to a checked config. `loading.py` is the way in."""

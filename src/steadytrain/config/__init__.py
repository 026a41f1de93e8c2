"""Turns the command line and conf/, or a saved run, into a checked config. Start reading at loading.py."""

"""Runs a sweep's jobs and ranks them. launching.py starts and ends a sweep, and sweepers.py chooses its jobs."""

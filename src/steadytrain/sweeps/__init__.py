"""A sweep's folder and its ranking. app/sweeping.py runs the jobs."""

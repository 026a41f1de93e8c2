"""A sweep's folder, its ranking, and successive halving. app/sweepers.py and app/sweeping.py run the jobs."""

"""Runs a job, from claiming its folder to recording how it ended. Start reading at main.py, and then job.py."""

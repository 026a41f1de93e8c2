"""A job, from claiming its folder to recording how it ended."""

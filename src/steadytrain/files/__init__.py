"""Reading and writing files safely: atomic writes, locks, size limits, and what must not be written."""

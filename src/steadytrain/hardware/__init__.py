"""Devices, precision, processes, DDP and FSDP, and the random generators."""

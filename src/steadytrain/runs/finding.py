"""Finds the runs and sweeps at or under a path."""

import os
from collections.abc import Iterator


def run_folders(path: str, whole_sweeps: bool = False) -> Iterator[str]:
    """Yields each run's folder once. With `whole_sweeps`, it yields a sweep's folder in place of its jobs'."""
    visited: set[tuple[int, int]] = set()

    def walk(path: str) -> Iterator[str]:
        try:
            found = os.stat(path)
            if (found.st_dev, found.st_ino) in visited:  # by a link, such as `latest`
                return
            visited.add((found.st_dev, found.st_ino))
            entries = {entry.name: entry for entry in os.scandir(path)}
        except OSError:
            return
        # A config.yaml alone makes no run, since other programs write one.
        is_run = (
            entries.keys() & {"run.json", ".config.yaml"}
            or {"config.yaml", "metrics.jsonl"} <= entries.keys()
        )
        if is_run or (whole_sweeps and ".jobs" in entries):
            yield path
            return
        for entry in sorted(entries.values(), key=lambda entry: (entry.is_symlink(), entry.name)):
            if entry.name[0] != "." and os.path.isdir(entry.path):
                yield from walk(entry.path)

    return walk(path)

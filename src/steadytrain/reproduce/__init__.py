"""Reruns and compares runs, for `verify`, `diff`, `branch=` and `replay=`. Training works without this package."""

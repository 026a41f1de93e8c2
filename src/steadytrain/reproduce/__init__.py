"""Optional. Reruns a run's steps: `verify`, `diff`, `branch=` and `replay=`."""

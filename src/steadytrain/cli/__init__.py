"""The `steadytrain` command, and the tools that use a finished run."""

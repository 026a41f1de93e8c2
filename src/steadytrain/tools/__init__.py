"""The `steadytrain` command's tools. They take everything from the run folder."""

"""The flight recorder: a ring of states, verdicts on alarms, incidents, and their diagnosis."""

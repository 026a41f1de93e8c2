"""Finds where two versions of a run part, and whether that is rounding or a change.

Read in this order: summaries.py and tracing.py record a step, parting.py and calls.py compare two records, and
search.py drives two processes, each a side.py, to the step that matters. float64.py is how rounding is told apart.
"""

"""From runs to a paper: `steadytrain table`, `plot` and `report`, and `steadytrain.results`.

comparison.py groups runs into settings, and all four begin with it. The report's page is laid out in Python, and
page.js draws its charts with Plotly.
"""

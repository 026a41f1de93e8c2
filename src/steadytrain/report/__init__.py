"""The page that `steadytrain report` writes. Python gathers and thins the data, and page.js draws it with Plotly."""

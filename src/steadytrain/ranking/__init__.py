"""What runs have scored, and which setting is best. Sweeps, tables, figures and the report all rank with this."""

"""Where users' code is met. What it returns, saves or changes is brought to one form here."""

"""Converts what users' code returns (losses, metrics, media and arrays) to the forms that the engine works with."""

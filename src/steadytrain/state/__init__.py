"""The attributes of users' objects: how they are walked, put back, saved and fingerprinted."""

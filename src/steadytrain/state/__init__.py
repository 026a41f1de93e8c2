"""A run's state, and how it is copied, saved, restored and fingerprinted. Start with train_state.py."""

"""Choices for speed. Each fills only what the user left open, and has a switch in `tuning`."""

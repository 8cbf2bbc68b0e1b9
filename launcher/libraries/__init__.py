"""Gaps in the libraries that scripts use, which belong to no feature of ours. One module a gap."""

"""A hostfile, started through the user's own ssh."""

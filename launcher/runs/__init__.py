"""The run directory: what ranks record, and the report and root cause read from it."""

"""Files and flags -> one validated, frozen Plan that remembers each value's source. No torch."""

"""Find the repeated blocks of a model, and compile them."""

"""What all features share inside a rank.

`seams` replaces a name in a library, `ranks` says which rank this is, `callers` says who made a
call, and `zero` knows DeepSpeed's engines and sharded parameters.
"""

"""The run directory: what ranks record in it, and what `report` and `compare` make of that.

`directory`, `records` and `cause` are its format. `recorder`, `compiles`, `coverage` and `trial`
write it from inside a rank, and are the only modules here that import torch.
"""

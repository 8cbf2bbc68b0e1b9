"""`tuning.skip_padding`: the batch keeps its layout, and its pads skip the matrix products.

`tokens` says which positions a call needs. `layers` has the forward that runs a linear layer, an
MLP or a mixture's experts on those alone, and reports any gradient that reaches another position.
`watch` follows one block of each kind through one call, to find those modules and whatever no
gradient would show. `checks` decides from all that which calls may leave their padding out.
"""

"""Ridge regression from the hidden layer's outputs H to the targets.

It follows van Heeswijk and Miche (2015). `hth_tsqr` sums up the rows as HᵀH or by a tall-skinny QR
(TSQR), `spectrum` decomposes that summary once for all penalties, `press` finds their leave-one-out
errors (PRESS), and `ridge` is the solver that runs these steps.
"""

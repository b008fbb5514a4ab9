"""The read-out, which is the linear map from the hidden layer's output H to the scores.

`solver` defines the read-out and what its solvers share, such as the path of penalties to try.
`elastic_net` solves squared loss with one pass over the rows. `newton_apg` solves any loss with a
pass for each iteration, by Newton's method or accelerated proximal gradients (APG). It uses
`descent`, `loss_pass` and `sampled_hessian`. The solver for plain ridge regression is in the
package `daskelm._terms.dense.ridge`.
"""

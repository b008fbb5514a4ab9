"""The scikit-learn estimators: their parameters, methods and fitted attributes.

`regressor` and `classifier` inherit from `base`, which fits and saves, and through it from
`fitted`, which predicts. `hidden_layer` is the transformer. They do no numerical work themselves:
`arguments` and `conversion` turn what the user passes into settings and rows for other packages.
"""

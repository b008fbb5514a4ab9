"""The Extreme Learning Machine (ELM): a fixed hidden layer, and a linear read-out of its output H.

A model's score is a sum of parts, its *terms*. This is the dense term, so called because all its
weights act on every row. It implements two papers:

1. van Heeswijk and Miche, "Binary/ternary extreme learning machines", 2015.
2. Guo, "Extreme Learning Machine with Elastic Net Regularization".

=============================================  ==================  =========================
Subject                                        Paper and section   Module
=============================================  ==================  =========================
The hidden layer and its output matrix H       1, section 2.2      `hidden_layer`
Binary and ternary weights                     1, sections 3.2-3   `builders.random_neurons`
Batch intrinsic plasticity (BIP)               1, section 2.5.2    `builders.random_neurons`
Ridge, with leave-one-out errors by PRESS      1, sections 2.3-4   `ridge`
The relevance of inputs                        1, section 4.3.2    `hidden_layer`
The elastic net with squared loss              2, section 3        `readout.elastic_net`
Accelerated proximal gradient (APG), on Dask   2, section 3        `readout.newton_apg`
=============================================  ==================  =========================

PRESS is the predicted residual sum of squares, which a linear model has in closed form. The module
`stage` fits the term from these parts, and `term` holds the fitted result.
"""

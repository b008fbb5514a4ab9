"""Describing a model and its training to people, for both the commands and the estimators.

`facts` lists what a model knows of itself, and `wording` turns that into the lines of its summary.
`findings` compares a model with test rows. `page` makes the HTML report from those three and from
the charts. Only `page`, `drawing` and the two modules of charts need matplotlib. `progress` says in
words how far a fit or a prediction has come.
"""

"""Every change that we make to another library: `table` lists them, and `rows` applies them.

Nothing here imports Paddle, or the features that supply the replacements, until a row is applied.
"""

"""`parallelize`, and the styles that its plans are made of."""

__all__: list[str] = []

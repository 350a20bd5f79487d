"""`patch`: the fused head inside a model that exists already."""

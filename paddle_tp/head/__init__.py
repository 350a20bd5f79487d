"""The chunk loop, and the losses and decoders that are built on it."""

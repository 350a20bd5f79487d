"""The only folder that uses private Paddle names, so that a new release is met in one place."""

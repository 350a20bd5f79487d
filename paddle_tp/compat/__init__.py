"""PaddleNLP's names and signatures, and `patch` for its models and PaddleFormers'."""

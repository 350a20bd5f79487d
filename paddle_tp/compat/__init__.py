"""PaddleNLP's names and signatures."""

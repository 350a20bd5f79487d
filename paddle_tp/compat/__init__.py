"""PaddleNLP's four names, with their signatures."""

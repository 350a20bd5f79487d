"""What a call settles before its first chunk: checks, the shard, and the tokens that count."""

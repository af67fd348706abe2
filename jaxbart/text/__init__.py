"""Text in and out: tokenizers, length buckets and users' files."""

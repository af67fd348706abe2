"""Text to ids and back: tokenizers, sentences and character offsets."""

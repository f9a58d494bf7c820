"""Images as the embeddings that a language model reads."""

"""What a sample is and where it lies: windows of tokens, or pairs of texts."""

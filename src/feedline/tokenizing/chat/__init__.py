"""Conversations to ids and a loss mask, through the tokenizer's chat template."""

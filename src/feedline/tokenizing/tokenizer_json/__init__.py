"""The file `tokenizer.json`, and the library `tokenizers` that runs it, in both its generations."""

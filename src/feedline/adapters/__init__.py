"""A recipe's data in other people's trainers: transformers and Lightning."""

"""The engine of the batch jobs: ranks, workers, receipts, scratch files and sorting."""

"""`feedline train`: a T5 on a pipeline of ranks, from the plan to the exported model."""

"""Partitions prompts into parts, and runs the workers that write their activations to a store."""

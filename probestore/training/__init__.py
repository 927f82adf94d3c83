"""Fits, selects, calibrates and evaluates probes on labeled activations. `train.py` is the entry point."""

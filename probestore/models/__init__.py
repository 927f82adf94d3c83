"""Model loading, fingerprints, tokenization and hook points."""

"""Thresholds, certificates, metrics, splits and drift detection: arrays in, frozen results out."""

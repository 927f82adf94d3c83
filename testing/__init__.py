"""Models, rows, references and mocks that both tests/ and benchmarks/ import."""

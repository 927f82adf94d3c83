"""Attention over packed sequences whose keys lie in spans of the KV cache.

Back ends: a C++ kernel on a CPU, `cascade` on a GPU, and `gathered` for what the GPU's fused operator refuses.
"""

"""Runs a language model so that each distinct token is computed once.

`Engine` loads a `models.source.ModelSource`, and offers `add_request`, `step` and `abort_request`, and on top of those
`complete` (completions) and `harvest` (hidden states too).
"""

from probestore.engine.collector import HarvestOutput
from probestore.engine.completion import Completion
from probestore.engine.core import Engine
from probestore.engine.hooks import ActivationHook, EarlyExitHook
from probestore.engine.prefix_trie import PrefixTrie, common_length
from probestore.engine.request import Request
from probestore.sampling_params import SamplingParams

__all__ = [
    "ActivationHook",
    "Completion",
    "EarlyExitHook",
    "Engine",
    "HarvestOutput",
    "PrefixTrie",
    "Request",
    "SamplingParams",
    "common_length",
]

"""Converts between the engine's sampling parameters and the settings that a store records."""

from dataclasses import asdict

from probestore.sampling_params import SamplingParams
from probestore.store import HarvestSettings, SamplingSettings


def build_sampling_settings(params: SamplingParams, seed: int) -> SamplingSettings | None:
    """None for plain greedy decoding. Parameters without effect are reset, so they stay out of the fingerprint."""
    if params.temperature:
        return SamplingSettings(
            params.temperature, params.top_k, params.top_p, params.min_p, params.repetition_penalty, seed
        )
    if params.repetition_penalty == 1:
        return None
    return SamplingSettings(temperature=0.0, repetition_penalty=params.repetition_penalty)


def build_sampling_params(settings: HarvestSettings) -> SamplingParams:
    keywords = asdict(settings.sampling) if settings.sampling else {}
    keywords.pop("seed", None)
    return SamplingParams(settings.max_new_tokens, settings.stop, **keywords)

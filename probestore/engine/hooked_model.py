"""A private view of a model, with hooks on its blocks. The caller's model is never changed."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from probestore.errors import InvalidInputError
from probestore.layers import Layer
from probestore.models.hook_points import find_blocks, register_layer_hook
from probestore.models.sublayers import Site, SublayerSite, hook_sublayer

# Receives a site's value, [batch tokens, width]. Returns True when nothing later in the pass is needed.
LayerCallback = Callable[[Site, torch.Tensor], bool]


class StopForward(Exception):
    """Leaves the model's forward pass early."""


class HookedModel:
    def __init__(self, model: Any) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise InvalidInputError("prompt-tuning adapters add tokens of their own, and are not supported")
        if model.get_output_embeddings() is None or model.config.is_encoder_decoder:
            raise InvalidInputError(f"{type(model).__name__} is not a causal language model")
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
            model = model.get_base_model()
        # Modules and config are copied; the weights are shared.
        self.model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()}).eval()
        self.device: torch.device = self.model.device
        self.blocks = find_blocks(self.model)
        self.layers: tuple[Layer, ...] = ("embed", *range(len(self.blocks)))
        self.hidden_size: int = self.model.config.get_text_config().hidden_size
        self._on_layer: LayerCallback | None = None
        self._logit_offsets: torch.Tensor | slice = slice(None)
        self._expected_shape: tuple[int, ...] = ()
        self._sublayer_sites: set[SublayerSite] = set()
        for layer in self.layers:
            register_layer_hook(self.blocks, layer, partial(self._on_layer_output, layer))
        self.model.get_output_embeddings().register_forward_pre_hook(self._select_logit_tokens)

    def hook_sublayers(self, sites: Iterable[SublayerSite]) -> None:
        """From now on, passes report these sites too."""
        for site in sites:
            if site not in self._sublayer_sites:
                hook_sublayer(self.model, site, partial(self._on_sublayer_value, site))
                self._sublayer_sites.add(site)

    def forward(
        self, input_ids: torch.Tensor, on_layer: LayerCallback, logit_offsets: torch.Tensor | slice, **inputs: Any
    ) -> Any:
        """The model's output, with logits only for `logit_offsets` along the tokens. None if `on_layer` ends the pass.

        The model is never told which logits are needed, since Gemma 4 would then drop tokens in its upper blocks.
        """
        self._on_layer, self._logit_offsets = on_layer, logit_offsets
        self._expected_shape = (*input_ids.shape, self.hidden_size)
        try:
            return self.model(input_ids=input_ids, **inputs)
        except StopForward:
            return None
        finally:
            self._on_layer = None  # It would keep a harvest's states alive.

    def _on_layer_output(self, layer: Layer, hidden: torch.Tensor) -> None:
        if self._on_layer is None:  # The model was called directly, and not through `forward`.
            return
        if hidden.shape != self._expected_shape:
            raise InvalidInputError(f"layer {layer} has shape {tuple(hidden.shape)}, not {self._expected_shape}")
        if self._on_layer(layer, hidden.flatten(0, 1)):
            raise StopForward

    def _on_sublayer_value(self, site: SublayerSite, value: torch.Tensor) -> None:
        if self._on_layer is None:
            return
        token_shape = self._expected_shape[:2]
        if value.shape[:-1] not in (token_shape, (token_shape[0] * token_shape[1],)):
            raise InvalidInputError(
                f"hook point {site.hook_point!r} has shape {tuple(value.shape)}, not one vector a token"
            )
        self._on_layer(site, value.flatten(0, -2))

    def _select_logit_tokens(self, _: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        offsets = self._logit_offsets
        return (
            args[0][:, offsets] if isinstance(offsets, slice) else args[0].index_select(1, offsets.to(args[0].device))
        )

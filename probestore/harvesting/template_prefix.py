"""The token ids of a template's static prefix."""

import numpy as np

from probestore.data.template import Template
from probestore.engine import common_length
from probestore.errors import InvalidInputError
from probestore.harvesting.prompt_texts import RenderingOptions
from probestore.models.tokenizer import PromptTokenizer, TokenIds
from probestore.prompt_types import Chat, RenderedPrompt


def find_template_prefix(
    template: Template,
    tokenizer: PromptTokenizer,
    options: RenderingOptions,
    first_prompt: RenderedPrompt,
    common_ids: TokenIds,
) -> TokenIds:
    """`common_ids` are those that all planned rows begin with."""
    (first_ids,) = tokenizer.tokenize_prompts([first_prompt])
    prefix_prompts = [options.apply_defaults(template.static_prefix)]
    if isinstance(static_prefix := prefix_prompts[0], Chat) and template.uses_row_chat:
        if not static_prefix:  # Even the template's default system message is absent from a chat that has its own.
            return np.empty(0, np.int32)
        # A row's tools can go before or after the instructions, so the prefix ends with their text at the latest.
        extended = [*static_prefix[:-1], static_prefix[-1] | {"content": static_prefix[-1]["content"] + "?"}]
        request = {"role": "user", "content": ""}
        prefix_prompts = [
            Chat([*messages, request], static_prefix.template_kwargs) for messages in (static_prefix, extended)
        ]
        first_ids = first_ids[: len(common_ids) + 1]
    try:
        all_ids = tokenizer.tokenize_prompts(tokenizer.render(prefix_prompts))
    except InvalidInputError:  # Some chat templates refuse a chat that has no user message yet.
        return np.empty(0, np.int32)
    prefix = first_ids[: min(common_length(static_ids, first_ids[:-1]) for static_ids in all_ids)]
    # The static prefix's last token can merge with what follows it in some rows and not in others.
    return common_ids if len(common_ids) == len(prefix) - 1 else prefix

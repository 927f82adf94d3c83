"""Prompts to token ids: the only tokenization path of harvest and guard."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from probestore.errors import InvalidInputError
from probestore.models.chat_template import ChatError, ChatRenderer
from probestore.models.control_tokens import ControlTokens
from probestore.models.token_offsets import ByteOffsets, Offsets, compute_decoded_offsets, get_encoding_offsets
from probestore.prompt_types import RENDERING_VERSION, Chat, RenderedPrompt, TokenizedPrompt, TokenPrompt

Prompt = str | Sequence[Mapping[str, Any]]
TokenIds = NDArray[np.int32]


class PromptTokenizer:
    """`config` is the model's. Without it, the model is taken to be causal and token ids are not range-checked."""

    def __init__(self, tokenizer: Any, max_tokens: int | None, config: Any = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InvalidInputError(f"{type(tokenizer).__name__} is not backed by the tokenizers library")
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        # A private copy: transformers leaves each call's padding and truncation set on the shared one.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.vocab_size: int | None = getattr(config, "vocab_size", None)
        self._bos_token: str | None = tokenizer.bos_token or None
        self._split_special_tokens = bool(tokenizer.split_special_tokens)
        self._control_tokens = ControlTokens(tokenizer, self.backend)
        self._chat_renderer = ChatRenderer(tokenizer, self._control_tokens)
        # A causal model would be probed at the appended token, and would generate after the end of a document.
        # A masked language model was trained with its [SEP], and every state depends on it.
        sequence_ids = self.backend.encode("a").sequence_ids
        appended_count = sequence_ids[::-1].index(0) if 0 in sequence_ids else 0
        self._removed_suffix_length = 0 if not appended_count or _is_masked_lm(config) else appended_count
        self._added_counts = (sequence_ids.index(0) if 0 in sequence_ids else 0, appended_count)

    def render_prompt(self, prompt: Prompt) -> str:
        """The prompt as the model reads it."""
        return self.render([prompt])[0].text

    def render(
        self,
        prompts: Sequence[Prompt],
        rows: Sequence[int] | None = None,
        rendering_version: int = RENDERING_VERSION,
        locate_roles: bool = False,
    ) -> list[RenderedPrompt]:
        """Applies the chat template to the chats among `prompts`. Errors name prompts by `rows`.

        With `rendering_version` 1, refuses each prompt that version 1 would have given other token ids.
        `locate_roles` fills `role_spans`, for which each chat is rendered again.
        """
        rendered = []
        for row_index, prompt in zip(range(len(prompts)) if rows is None else rows, prompts, strict=True):
            try:
                rendered.append(self._render_prompt(prompt, rendering_version == 1, locate_roles))
            except ChatError as error:
                raise InvalidInputError(f"row {row_index} (counting from 0): {error}") from None
            if rendering_version == 1 and self._differs_from_version_1(prompt, rendered[-1]):
                raise InvalidInputError(
                    f"row {row_index} (counting from 0) now gets other token ids than under rendering version 1, "
                    "with which this store or guard was made: leave the row out, or make a new one in another directory"
                )
        return rendered

    def tokenize_prompts(self, prompts: Sequence[RenderedPrompt]) -> list[TokenIds]:
        """Unchecked ids. Literal spans stay text, and no prompt ends with a token that the tokenizer appends."""
        texts = [prompt.text if prompt.token_ids is None else "" for prompt in prompts]
        all_ids = self.tokenize(texts, [prompt.is_chat for prompt in prompts])
        for index, prompt in enumerate(prompts):
            if prompt.token_ids is not None:
                all_ids[index] = prompt.token_ids
                continue
            add_special_tokens = self._adds_special_tokens(prompt)
            if prompt.literal_spans:
                token_ids, _ = self._control_tokens.tokenize(prompt.text, prompt.literal_spans, add_special_tokens)
                all_ids[index] = np.array(token_ids, np.int32)
            if add_special_tokens and self._removed_suffix_length:
                all_ids[index] = all_ids[index][: -self._removed_suffix_length]
        return all_ids

    def tokenize_with_offsets(self, prompts: Sequence[RenderedPrompt]) -> list[TokenizedPrompt]:
        """The ids of `tokenize_prompts`, with each token's character range in the prompt's text, and its role.

        A token has the role of the message that it overlaps. One that the tokenizer adds has an empty range.
        """
        results: dict[int, TokenizedPrompt] = {}
        add_flags = list(map(self._adds_special_tokens, prompts))
        for add_special_tokens in set(add_flags):
            indices = [index for index, flag in enumerate(add_flags) if flag == add_special_tokens]
            encoded = self._encode_with_offsets([prompts[index] for index in indices], add_special_tokens)
            for index, (ids, offsets) in zip(indices, encoded, strict=True):
                roles = np.zeros(len(ids), np.uint8)
                for start, end, role_code in prompts[index].role_spans:
                    roles[(offsets[:, 0] < end) & (offsets[:, 1] > start)] = role_code
                results[index] = TokenizedPrompt(ids, offsets, roles)
                if add_special_tokens and (appended_count := self._added_counts[1]):
                    offsets[-appended_count:] = len(prompts[index].text)
                    results[index] = results[index].take(slice(len(ids) - self._removed_suffix_length))
        return [results[index] for index in range(len(prompts))]

    def fit_to_context(
        self,
        prompts: Sequence[TokenizedPrompt],
        max_new_tokens: int = 0,
        truncate: bool = False,
        rows: Sequence[int] | None = None,
    ) -> list[TokenizedPrompt]:
        """`validate_and_truncate`, with offsets and roles. Offsets remain ranges in the whole text."""
        all_ids = self.validate_and_truncate([prompt.ids for prompt in prompts], max_new_tokens, truncate, rows)
        return [
            prompt if len(ids) == len(prompt.ids) else prompt.take(self._get_kept_positions(prompt.ids, len(ids)))
            for prompt, ids in zip(prompts, all_ids, strict=True)
        ]

    def tokenize(self, texts: Sequence[str], chats: bool | Sequence[bool] = False) -> list[TokenIds]:
        """The tokenizer's own ids. Chats, and texts that begin with BOS, get no special tokens added.

        The tokenizer hash and a guard's reference states depend on this. Prompts go through `tokenize_prompts`.
        """
        chat_flags = [chats] * len(texts) if isinstance(chats, bool) else chats
        has_special_tokens = [chat or self._starts_with_bos(text) for text, chat in zip(texts, chat_flags, strict=True)]
        ids: dict[int, TokenIds] = {}
        for is_complete in set(has_special_tokens):
            rows = [row_index for row_index, flag in enumerate(has_special_tokens) if flag == is_complete]
            encodings = self.backend.encode_batch_fast(
                [texts[row_index] for row_index in rows], add_special_tokens=not is_complete
            )
            ids.update(
                (row_index, np.array(encoding.ids, dtype=np.int32))
                for row_index, encoding in zip(rows, encodings, strict=True)
            )
        return [ids[row_index] for row_index in range(len(texts))]

    def validate_and_truncate(
        self,
        ids: Sequence[TokenIds],
        max_new_tokens: int = 0,
        truncate: bool = False,
        rows: Sequence[int] | None = None,
    ) -> list[TokenIds]:
        """Refuse empty and over-long prompts and unknown ids, naming them by `rows`. `truncate` cuts the start."""
        row_indices = range(len(ids)) if rows is None else rows
        if empty_rows := [
            row_index for row_index, token_ids in zip(row_indices, ids, strict=True) if not len(token_ids)
        ]:
            raise InvalidInputError(f"the prompt is empty in {_format_rows(empty_rows)}")
        if self.vocab_size and len(ids) and (max_id := np.concatenate(ids).max()) >= self.vocab_size:
            invalid_rows = [
                row_index
                for row_index, token_ids in zip(row_indices, ids, strict=True)
                if token_ids.max() >= self.vocab_size
            ]
            raise InvalidInputError(
                f"the prompt has a token that the model lacks in {_format_rows(invalid_rows)}: id {max_id} "
                f"({self.backend.id_to_token(int(max_id))!r}), where the model's vocab_size is {self.vocab_size}"
            )
        if self.max_tokens is None:
            return list(ids)
        max_prompt_length = self.max_tokens - max_new_tokens
        if max_prompt_length < 2:
            raise InvalidInputError(
                f"max_new_tokens={max_new_tokens} leaves no prompt in a context length of {self.max_tokens}"
            )
        long_rows = [
            row_index
            for row_index, token_ids in zip(row_indices, ids, strict=True)
            if len(token_ids) > max_prompt_length
        ]
        if long_rows and not truncate:
            raise InvalidInputError(
                f"the prompt is too long in {_format_rows(long_rows)}: up to {max(map(len, ids))} tokens, "
                f"where the limit is {max_prompt_length}; shorten it (in harvest and run, --truncate drops its start)"
            )
        return [
            token_ids[self._get_kept_positions(token_ids, max_prompt_length)]
            if len(token_ids) > max_prompt_length
            else token_ids
            for token_ids in ids
        ]

    def encode(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 0,
        truncate: bool = False,
        rows: Sequence[int] | None = None,
        rendering_version: int = RENDERING_VERSION,
    ) -> list[TokenIds]:
        all_ids = self.tokenize_prompts(self.render(prompts, rows, rendering_version))
        return self.validate_and_truncate(all_ids, max_new_tokens, truncate, rows)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def _starts_with_bos(self, text: str) -> bool:
        return self._bos_token is not None and text.startswith(self._bos_token)

    def _adds_special_tokens(self, prompt: RenderedPrompt) -> bool:
        if prompt.is_chat or prompt.token_ids is not None:
            return False
        return bool(prompt.literal_spans) or not self._starts_with_bos(prompt.text)

    @cached_property
    def _byte_offsets(self) -> ByteOffsets | None:
        return ByteOffsets.create(self.backend)

    def _encode_with_offsets(
        self, prompts: Sequence[RenderedPrompt], add_special_tokens: bool
    ) -> Iterator[tuple[TokenIds, Offsets]]:
        byte_offsets, added_counts = self._byte_offsets, self._added_counts if add_special_tokens else (0, 0)
        encode_batch = self.backend.encode_batch_fast if byte_offsets else self.backend.encode_batch
        texts = ["" if prompt.literal_spans or prompt.token_ids is not None else prompt.text for prompt in prompts]
        for prompt, encoding in zip(prompts, encode_batch(texts, add_special_tokens=add_special_tokens), strict=True):
            if prompt.literal_spans:
                id_list, exact = self._control_tokens.tokenize(prompt.text, prompt.literal_spans, add_special_tokens)
                yield np.array(id_list, np.int32), exact
                continue
            ids = np.array(encoding.ids, np.int32) if prompt.token_ids is None else prompt.token_ids
            offsets = byte_offsets.compute_offsets(ids, prompt.text, *added_counts) if byte_offsets else None
            if offsets is None and prompt.token_ids is not None:
                offsets = compute_decoded_offsets(self.backend, ids, prompt.text)
            elif offsets is None:
                if byte_offsets:  # The tokenizer normalized or dropped a character.
                    encoding = self.backend.encode(prompt.text, add_special_tokens=add_special_tokens)
                offsets = get_encoding_offsets(encoding)
            yield ids, offsets

    def _render_prompt(self, prompt: Prompt, allow_omissions: bool, locate_roles: bool) -> RenderedPrompt:
        if isinstance(prompt, TokenPrompt):
            return RenderedPrompt(self.decode(prompt), token_ids=np.array(prompt, np.int32))
        if isinstance(prompt, str):
            rendered = RenderedPrompt(prompt)
        else:
            chat = prompt if isinstance(prompt, Chat) else Chat(map(dict, prompt))
            rendered = self._chat_renderer.render(chat, allow_omissions, locate_roles)
        if not self._split_special_tokens:
            return rendered
        spans = {*rendered.literal_spans, *self._control_tokens.find_special_spans(rendered.text)}
        return rendered._replace(literal_spans=tuple(sorted(spans)))

    def _differs_from_version_1(self, prompt: Prompt, rendered: RenderedPrompt) -> bool:
        """Version 1 removed all nulls, passed no tools or variables, and always continued an assistant message."""
        if rendered.token_ids is not None:
            return False
        try:
            text = prompt
            if not isinstance(text, str):
                text = self._chat_renderer.apply_template(Chat(_remove_nulls(list(text)), continue_final_message=True))
        except ChatError:
            return False  # Version 1 refused the prompt, so it had no ids.
        if text == rendered.text and not rendered.literal_spans and not self._removed_suffix_length:
            return False
        return not np.array_equal(self.tokenize([text], rendered.is_chat)[0], self.tokenize_prompts([rendered])[0])

    def _get_kept_positions(self, ids: TokenIds, max_prompt_length: int) -> np.ndarray:
        bos_count = int(ids[0] == self.tokenizer.bos_token_id)
        return np.r_[:bos_count, len(ids) + bos_count - max_prompt_length : len(ids)]


def _is_masked_lm(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_decoder = config is None or getattr(config, "is_decoder", False)
    return not is_decoder and config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value


def _format_rows(rows: list[int]) -> str:
    preview = ", ".join(map(str, sorted(rows)[:5]))
    remainder = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"row{'s' * (len(rows) > 1)} {preview}{remainder} (counted from 0)"

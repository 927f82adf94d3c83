"""A recipe: how rows become prompts, how far the model runs, what is predicted, and what the guard does about it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from probestore.data.classes import normalize_label
from probestore.data.columns import format_suggestion
from probestore.data.prompts import Prompt
from probestore.data.spec import Spec
from probestore.data.template import Template
from probestore.errors import InvalidInputError
from probestore.prompt_types import RENDERING_VERSION
from probestore.recipes.behaviors import AnyBehavior
from probestore.recipes.field_types import ClassName, Pattern
from probestore.sampling_params import SamplingParams

SamplingKey = Literal["temperature", "top_p", "top_k", "min_p", "repetition_penalty"]


class RecipeDecoding(Spec):
    """How completions are generated, by probestore or elsewhere. The columns hold results that were logged."""

    max_new_tokens: Annotated[int, Field(ge=1)] = 64
    stop: Annotated[Pattern | None, BeforeValidator(lambda pattern: pattern or None)] = None  # TOML has no null
    checkpoints: tuple[int, ...] = ()  # numbers of generated tokens at which the guard decides again
    completion_column: str | None = None
    logprob_column: str | None = None
    sampling: dict[SamplingKey, int | float] = Field(default_factory=dict)  # empty is greedy

    def get_sampling_params(self) -> SamplingParams:
        """The complete settings, in which a temperature of 0 is greedy.

        An empty `sampling` is greedy. Otherwise `temperature` defaults to 1, and a `top_k` of -1 disables top-k.
        Raises InvalidInputError for a value out of range, which only a recipe of rendering version 1 can hold.
        """
        settings: dict[str, Any] = {"temperature": 1.0 if self.sampling else 0.0}
        for name, value in self.sampling.items():
            if name != "top_k":
                settings[name] = float(value)
            elif value != -1:
                settings[name] = int(value) if value % 1 == 0 else value
        return SamplingParams(self.max_new_tokens, self.stop, **settings)


class Action(Spec):
    """What the guard does when it is confident. With `on` it is an alarm, which acts on that one class."""

    kind: Literal["answer", "abstain", "flag"] = "answer"
    on: ClassName | None = None
    promise: Literal["precision", "recall"] = "precision"
    message: str = "I can't help with that."
    answer: str = "{label}"

    @model_validator(mode="after")
    def _validate_alarm(self) -> Self:
        if self.kind == "answer" and (self.on is not None or self.promise == "recall"):
            raise ValueError("`on` and a recall promise are for alarms: set kind to 'abstain' or 'flag'")
        if self.kind != "answer" and self.on is None:
            raise ValueError(f"kind {self.kind!r} needs `on`, the class that it acts on")
        return self

    @property
    def is_alarm(self) -> bool:
        return self.kind != "answer"

    def format_response(self, label: str) -> str:
        """The response that replaces the completion of a request that exits."""
        return {"answer": self.answer.replace("{label}", label), "abstain": self.message, "flag": ""}[self.kind]

    def find_class_index(self, classes: Sequence[str]) -> int | None:
        """The index in `classes` of the class that an alarm acts on."""
        if self.on is None:
            return None
        keys = [normalize_label(name) for name in classes]
        if normalize_label(self.on) not in keys:
            raise InvalidInputError(
                f"action.on is {self.on!r}, which is not a class ({format_suggestion(self.on, classes)})"
            )
        return keys.index(normalize_label(self.on))


class Recipe(Spec):
    """`model_dump(mode="json")` and `Recipe.parse` round-trip it through JSON."""

    name: str = "recipe"
    description: str = ""
    instructions: str = ""
    template: str | list[dict[str, str]] = "{{ text }}"
    examples: tuple[dict[str, JsonValue], ...] = ()
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    continue_final_message: bool = False  # A row's final assistant message is a prefill, and not the logged reply.
    rendering_version: Annotated[int, Field(ge=1, le=RENDERING_VERSION)] = RENDERING_VERSION
    decoding: RecipeDecoding = Field(default_factory=RecipeDecoding)
    behavior: Annotated[AnyBehavior, Field(discriminator="kind")]
    action: Action = Field(default_factory=Action)

    @model_validator(mode="after")
    def _validate_tables(self) -> Self:
        self.behavior.validate_alarm_class(self.action.on)
        if self.behavior.source == "logprob" and self.decoding.completion_column and self.generates:
            raise ValueError("the perplexity of completions made elsewhere needs decoding.logprob_column")
        if self.rendering_version > 1:  # Guards of format 1 were written without this validation, and must load.
            try:
                self.decoding.get_sampling_params()
            except InvalidInputError as error:
                raise ValueError(f"decoding.sampling.{error}") from None
        try:
            if self.classes:
                self.action.find_class_index(self.classes)
            self.build_prompt_template()
        except InvalidInputError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty until they are discovered in the data."""
        return self.behavior.get_classes()

    @property
    def generates(self) -> bool:
        """Whether labelling needs the model to generate. If not, its inputs are columns of the rows."""
        if self.behavior.source == "logprob":
            return self.decoding.logprob_column is None
        return self.behavior.source == "completion" and self.decoding.completion_column is None

    @property
    def depends_on_decoding(self) -> bool:
        """Whether a certificate for a decision on the prompt depends on which tokens are generated."""
        is_decoding_declared = bool(self.decoding.sampling or self.decoding.completion_column)
        return self.behavior.depends_on_decoding(self.action.promise, is_decoding_declared)

    def build_prompt_template(self) -> Template:
        """Instructions, then each example with its completion, then the row. Compiles the template on each call."""
        constants = {"classes": list(self.classes)}
        rendered_examples = [
            self._render_example(example_index, example, constants)
            for example_index, example in enumerate(self.examples)
        ]
        if not Template(self.template, constants).is_chat:
            blocks = [self.instructions.strip(), *(f"{prompt}{completion}" for prompt, completion in rendered_examples)]
            preamble = "".join(f"{block}\n\n" for block in blocks if block)
            return Template(self.template, constants, preamble, self.chat_template_kwargs)
        chat = [{"role": "system", "content": self.instructions.strip()}] if self.instructions.strip() else []
        for prompt, completion in rendered_examples:
            assert isinstance(prompt, list)
            chat += [*prompt, {"role": "assistant", "content": completion}]
        is_continued = self.continue_final_message or self.rendering_version == 1
        return Template(self.template, constants, chat, self.chat_template_kwargs, not is_continued, is_continued)

    def _render_example(
        self, example_index: int, example: dict[str, Any], constants: dict[str, Any]
    ) -> tuple[Prompt, str]:
        template = Template(self.template, {name: example.get(name, value) for name, value in constants.items()})
        for key in (*template.columns, "completion"):
            if key not in example:
                raise InvalidInputError(f"examples.{example_index} has no {key!r} ({format_suggestion(key, example)})")
        return template.render([example], example_index)[0], str(example["completion"])

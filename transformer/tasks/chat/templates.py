"""A conversation as token ids, by way of the model's chat template."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from transformer.data.lines import require_unicode
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError

Message = dict[str, str]
ROLES = ("system", "user", "assistant")

PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
"""What a model that has no template is taught."""

_FIRST_SURROGATE = 0xD800
# Some templates mark the assistant's turns with a tag that only transformers defines.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def checked(messages: Any) -> list[Message]:
    """The role and content of each turn. Anything that is not a list of turns is refused."""
    if not isinstance(messages, list | tuple):
        raise UserError("A conversation is a list of turns, each with a role and a content.")
    for number, turn in enumerate(messages, 1):
        if not isinstance(turn, Mapping) or turn.get("role") not in ROLES:
            raise UserError(f"Turn {number} needs a role: {', '.join(ROLES)}.")
        if not isinstance(turn.get("content"), str):
            raise UserError(f"Turn {number} needs a content that is text.")
        require_unicode(turn["content"], f"Turn {number}")
    return [{"role": turn["role"], "content": turn["content"]} for turn in messages]


class Template:
    """Only the template can write a control token. One that a turn spells stays text."""

    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        assert tokenizer.chat_template is not None
        self._tokenizer, self._source = tokenizer, tokenizer.chat_template
        self._controls = {tokenizer.control_name(token): token for token in tokenizer.special_ids}
        names = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, names))})")
        # While a turn is in the template, each character that could open a control token is
        # swapped for a lone surrogate, which no real text holds.
        openers = sorted({ord(name[0]) for name in names})
        self._hide = {code: _FIRST_SURROGATE + n for n, code in enumerate(openers)}
        self._show = {stand_in: code for code, stand_in in self._hide.items()}
        roles = {"bos": tokenizer.start_id, "eos": tokenizer.end_id, "pad": tokenizer.pad_id}
        self._names: dict[str, Any] = {
            f"{role}_token": tokenizer.control_name(token) for role, token in roles.items()
        }
        self._names["strftime_now"] = lambda form: (today or datetime.datetime.now()).strftime(form)

    def encode(self, messages: Sequence[Message], reply: bool = False) -> list[int]:
        """The ids of these turns, and with `reply` those that open the assistant's next one."""
        hidden = [turn | {"content": turn["content"].translate(self._hide)} for turn in messages]
        try:
            text = _compile(self._source).render(
                messages=hidden, add_generation_prompt=reply, tools=None, **self._names
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UserError(f"The model's chat template failed: {error}") from None
        parts: list[str | int] = [
            self._controls[part] if place % 2 else part.translate(self._show)
            for place, part in enumerate(self._control.split(text))
        ]
        return self._tokenizer.encode_parts(parts)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    """With the settings and names that published templates are written for."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals["raise_exception"] = refuse
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))

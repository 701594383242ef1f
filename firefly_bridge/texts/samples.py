"""One sample of text or chat, from the forms in which datasets keep them."""

import json
import re
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from orcasaq.documents import parse_json
from orcasaq.errors import OrcaError

_SURROGATE = re.compile("[\ud800-\udfff]")
_ANY_DAY = datetime(2025, 1, 1)  # Some templates print the date, and results must not change at midnight.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")
_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_EXCHANGE_KEYS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("user", "assistant"),
    ("question", "answer"),
    ("question", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
KEYS = {*_TEXT_KEYS, *_CHAT_KEYS, "system", "context", *(key for pair in _EXCHANGE_KEYS for key in pair)}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


class Message(NamedTuple):
    role: str
    content: str


class Chat(NamedTuple):
    messages: tuple[Message, ...]

    def rendered(self, tokenizer: Any, for_reply: bool = False, or_plain: bool = False) -> str:
        """As the model sees it. A base model has no template, and gets the messages one after another.

        With `or_plain`, so does a model whose template refuses the chat.
        """
        if not tokenizer.chat_template:
            return plain(self)
        # A tool's result goes in as the user's, as its call goes in as text.
        messages = [{"role": role.replace("tool", "user"), "content": content} for role, content in self.messages]
        try:
            template = _TODAY.sub(_on_any_day, tokenizer.get_chat_template())
            return tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=for_reply
            )
        except (TemplateError, TypeError, ValueError) as error:
            if or_plain:
                return plain(self)
            roles = ", ".join(message.role for message in self.messages[:6])
            raise OrcaError(f"the model's chat template refuses a chat that begins {roles}: {error}") from error


Sample = str | Chat


def _on_any_day(call: re.Match[str]) -> str:
    return json.dumps(_ANY_DAY.strftime(call["format"]))


def plain(sample: Sample) -> str:
    """A sample's text, with no chat template."""
    return sample if isinstance(sample, str) else "\n".join(message.content for message in sample.messages)


def parse_sample(item: Any, place: str) -> Sample:
    sample = _from_record(item, place) if isinstance(item, dict) else item
    if isinstance(sample, list):
        sample = Chat(tuple(_message(message, place) for message in sample))
    if not isinstance(sample, str | Chat):
        raise OrcaError(
            f'{place} must be a string, or have "text", "messages", "conversations", or "prompt" and "completion"'
        )
    if _SURROGATE.search(plain(sample)):
        raise OrcaError(f"{place} holds half of a character (a lone surrogate)")
    return sample


def _from_record(record: dict[str, Any], place: str) -> Any:
    """Its text, its messages, or None. Messages come first: a text beside them has another model's template."""
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    opening = _as_messages(fields.get("system"), "system")
    for key in _CHAT_KEYS:
        messages = fields.get(key)
        if isinstance(messages, str) and messages:  # As tables hold them.
            messages = parse_json(messages, place, list)
        if isinstance(messages, list):
            return opening + messages
    for asked, answered in _EXCHANGE_KEYS:
        if asked in fields and answered in fields and (fields[asked] or fields[answered]):
            question = fields[asked]
            if asked == "instruction" and (material := fields.get("input") or fields.get("context")):
                question = f"{question}\n\n{material}"
            return opening + _as_messages(question, "user") + _as_messages(fields[answered], "assistant")
    for key in _TEXT_KEYS:
        if fields.get(key) is not None:
            return fields[key]
    is_blank = not KEYS.isdisjoint(fields) and not any(fields.get(key) for key in KEYS)
    return "" if is_blank else None


def _as_messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value in (None, "") else [{"role": role, "content": str(value)}]


def _message(item: Any, place: str) -> Message:
    """OpenAI's or ShareGPT's."""
    if not isinstance(item, dict):
        raise OrcaError(f'{place}: a message must have "role" and "content", or "from" and "value"')
    role = item.get("role") or item.get("from")
    if str(role).lower() not in _ROLES:
        raise OrcaError(f"{place}: a message's role is {role!r}, and not system, user, assistant or tool")
    content = item.get("content") or item.get("value") or item.get("text") or item.get("parts") or ""
    if isinstance(content, list):  # Its images are left out.
        content = "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and part.get("text"))
    if reasoning := item.get("reasoning_content") or item.get("thinking"):
        content = f"{reasoning}\n{content}"
    if calls := item.get("tool_calls"):  # Templates disagree on their form, so they go in as text.
        content = f"{content}\n{json.dumps(calls, ensure_ascii=False, default=str)}".strip()
    return Message(_ROLES[str(role).lower()], str(content))

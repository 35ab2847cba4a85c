"""Cutting a conversation at its control tokens changes no id, under either generation."""

import json
import random

import pytest
from support import chats, families

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|bot|>{% else %}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% endif %}{% endfor %}"
)
WORDS = [
    "the",
    " mill",
    " ",
    "  ",
    "\n",
    "\n\n",
    "▁",
    "12",
    "é",
    "e\u0301",
    "東",
    "<tool_call>",
    "<",
]


@pytest.mark.parametrize(
    ("family", "flags"),
    [(family, {}) for family in ("Llama 3", "Qwen 2 and 3", "Llama 2", "Mistral", "Gemma")]
    + [(family, {"lstrip": True, "rstrip": True}) for family in ("Llama 3", "Llama 2", "Mistral")],
)
def test_the_ids_are_the_librarys_for_the_whole_text(tmp_path, family, flags):
    chats.write_tokenizer(tmp_path, family, TEMPLATE, **flags)
    draw = random.Random(0)
    talks = [
        ["".join(draw.choices(WORDS, k=draw.randint(0, 4))) for _ in "qaqa"] for _ in range(300)
    ]
    roles = [chats.user, chats.assistant] * 2
    records = [
        {"messages": [role(text) for role, text in zip(roles, talk, strict=True)]} for talk in talks
    ]
    encode = families.library_encoder(json.loads((tmp_path / "tokenizer.json").read_bytes()))
    expected = encode(["{}<|bot|>{}<|end|>{}<|bot|>{}<|end|>".format(*talk) for talk in talks])
    for engine in ("auto", "reference"):
        results = chats.by_feedline(chats.chat_encoder(tmp_path, engine=engine), records)
        assert [ids for ids, _ in results] == expected

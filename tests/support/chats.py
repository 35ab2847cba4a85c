"""Chat templates as TRL ships them, small tokenizers to go with them, and transformers' results."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
from support import families
from support.commands import documents_in

from feedline.corpus.chats import conversation_of
from feedline.corpus.texts import Texts
from feedline.tokenizing.chat.encoder import ChatEncoder
from feedline.tokenizing.chat.finding import find_templates
from feedline.tokenizing.files import find_tokenizer
from feedline.tokenizing.reference import open_reference

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

_MARKUP = re.compile(
    r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response)>"
)
# As in the real tokenizers, these are added tokens that are not marked as special.
_NOT_SPECIAL = re.compile("</?think>|</?tool_|<｜User|<｜Assistant|<｜tool")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(**arguments):
    call = {"type": "function", "id": "a1b2c3d4e", "function": {"name": "weather"}}
    call["function"]["arguments"] = arguments
    return assistant("", tool_calls=[call])


SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "a1b2c3d4e", "content": "Rain, 12 °C"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Which."}}}
TOOL = {"name": "weather", "description": "The weather <now>.", "parameters": CITY}
TOOLS = [{"type": "function", "function": TOOL}]

RECORDS = {
    "one exchange": {"messages": [user("What is 2+2?"), assistant("It is 4.")]},
    "a system message": {"messages": [SYSTEM, user("Grüße"), assistant("東京は雨 🙂")]},
    "three exchanges": {
        "messages": [
            user("Why?"),
            assistant("Because"),
            user("<b>"),
            assistant("<i>so</i>"),
            user("And?"),
            assistant("[1] No more."),
        ]
    },
    "white space at the edges": {
        "messages": [user(" a \n"), assistant("\n\n  b  "), user("\tc"), assistant(" d\n")]
    },
    "text that NFC changes": {"messages": [user("cafe\u0301"), assistant("the\u0301 12345")]},
    "an empty answer": {"messages": [user("Hush."), assistant("")]},
    "a last question": {"messages": [user("One"), assistant("Two"), user("Three")]},
    "reasoning": {"messages": [user("Hm?"), assistant("Yes.", reasoning_content="Let me see.")]},
    "reasoning in the text": {
        "messages": [user("Hm?"), assistant("<think>\nLet me see.\n</think>\n\nYes.")]
    },
    "a tool": {
        "messages": [user("Weather?"), calling(city="Köln"), RESULT, assistant("It rains.")],
        "tools": TOOLS,
    },
}


def template_text(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def write_tokenizer(folder, family, template, eos="</s>", size=1500, **flags):
    """A real vocabulary's start, with the control tokens that the template writes.

    `flags` are set on those. Its template adds the beginning token, as Llama's does.
    """
    spec = families.FAMILIES[family](size)
    spec = json.loads(spec.read_bytes()) if isinstance(spec, Path) else dict(spec)
    known = {token["content"] for token in spec["added_tokens"]}
    contents = sorted({"<s>", eos, *_MARKUP.findall(template)} - known)
    tokens = [families.added(text, not _NOT_SPECIAL.match(text), **flags) for text in contents]
    spec["added_tokens"] = [dict(token) for token in spec["added_tokens"]] + tokens
    vocab = spec["model"]["vocab"]
    new_ids = iter(range(len(vocab), 10**6))
    for token in spec["added_tokens"]:
        token["id"] = vocab[token["content"]] if token["content"] in vocab else next(new_ids)
    bos_id = next(token["id"] for token in spec["added_tokens"] if token["content"] == "<s>")
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [bos_id], "tokens": ["<s>"]}},
    }
    families.write(spec, folder)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": eos}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    Path(folder, "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def chat_encoder(folder, template=None, engine="auto", **options):
    files = find_tokenizer(folder)
    sources = find_templates(files, template and str(template))
    return ChatEncoder(open_reference(files, match_special=True), sources, options, engine)


def by_feedline(encoder, records):
    """For each record: its ids and its mask, the cause if it is bad, or None if it is dropped."""
    conversations = [conversation_of(record, "messages") for record in records]
    counts = np.ones(len(records), np.int64)
    texts = Texts(conversations, counts, counts.cumsum(), len(records), {})
    encoded = encoder.encode(texts)
    masks = encoded.sequences._replace(ids=encoded.loss.astype(int)).rows()
    results = zip(encoded.sequences.rows(), masks, strict=True)
    return [next(results) if kept else texts.bad.get(n) for n, kept in enumerate(encoded.counts)]


def load_with_transformers(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def by_transformers(tokenizer, record, template=None, **options):
    """The ids and the mask, or None if the template raises."""
    try:
        result = tokenizer.apply_chat_template(
            record["messages"],
            tools=record.get("tools"),
            chat_template=template,
            return_dict=True,
            return_assistant_tokens_mask=True,
            **options,
        )
    except Exception:
        return None
    return result["input_ids"], result["assistant_masks"]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def stored(prefix):
    """Each document of a dataset that is not packed: its ids and its mask."""
    marks = np.fromfile(f"{prefix}.meta/marks.bin", np.uint8, offset=24)
    has_loss = iter(np.unpackbits(marks, bitorder="little")[::2].tolist())
    return [(ids, [next(has_loss) for _ in ids]) for (ids,) in documents_in(prefix)]

"""`prepare --chat` and `--special-tokens`, from the files that users bring."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from support import chats, families
from support.chats import RECORDS, assistant, stored, user, write_jsonl
from support.commands import documents_in, files_in, jsonl, manifest_of, origins_in, refusal, run
from support.crashing import launch

QWEN = chats.template_text("qwen2_5")
TWIN = chats.template_text("qwen2_5_training")
TALK = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return chats.write_tokenizer(tmp_path_factory.mktemp("qwen"), "Qwen 2 and 3", QWEN)


@pytest.fixture(scope="module")
def theirs(tokenizer):
    return chats.load_with_transformers(tokenizer)


@pytest.fixture
def expected(theirs):
    return lambda records: [chats.by_transformers(theirs, record, TWIN) for record in records]


def test_the_dataset_holds_transformers_ids_and_masks_on_any_workers(prepare, expected):
    records = list(RECORDS.values()) * 8
    write_jsonl("in.jsonl", records)
    prepare("in.jsonl", "--chat", output="a/out")
    assert stored("a/out") == expected(records)
    assert Path("a/out.meta/chat_template.jinja").read_text() == QWEN
    prepare("in.jsonl", "--chat", "--workers", 2, "--engine", "reference", output="b/out")
    assert files_in("a") == files_in("b")


def test_two_ranks_shuffle_and_pack_chats_into_the_same_bytes(prepare, tokenizer):
    write_jsonl("in.jsonl", list(RECORDS.values()) * 8)
    words = ["in.jsonl", "--chat", "--shuffle", "--pack", 512]
    prepare(*words, output="a/out")
    statuses, texts = launch(["prepare", *words, "--tokenizer", tokenizer, "-o", "b/out"], 2)
    assert statuses == [0, 0], texts
    assert files_in("a") == files_in("b")


def test_every_form_of_a_record_gives_the_same_document(prepare, expected):
    talk = [chats.SYSTEM, *TALK[:2]]
    sharegpt = [{"from": "human", "value": "Q1"}, {"from": "gpt", "value": "A1"}]
    records = [
        {"messages": talk, "prompt": "unused"},
        {"messages": json.dumps(talk)},
        {"messages": [message | {"tool_calls": None} for message in talk], "tools": None},
        {"conversations": [{"from": "system", "value": "Be brief."}, *sharegpt]},
        {"conversations": sharegpt, "system": "Be brief.", "tools": ""},
        {"messages": talk[1:], "system": [{"type": "text", "text": "Be brief."}]},
        {"prompt": talk[:2], "completion": talk[2:]},
        {"prompt": json.dumps(talk[:2]), "completion": json.dumps(talk[2:])},
        {"prompt": "Q1", "completion": "A1", "system": "Be brief."},
    ]
    prepare(write_jsonl("in.jsonl", records), "--chat")
    assert stored("out") == expected([{"messages": talk}]) * len(records)
    prepare(write_jsonl("in.jsonl", [{"a": {"b": talk}}]), "--chat", "--key", "a.b", output="key")
    assert stored("key") == stored("out")[:1]


def test_sharegpts_tool_calls_are_tool_calls(prepare, expected):
    call = json.dumps({"name": "weather", "arguments": {"city": "Köln"}})
    said = {"human": "Weather?", "function_call": call, "observation": "Rain, 12 °C"}
    turns = [{"from": who, "value": text} for who, text in (said | {"gpt": "It rains."}).items()]
    record = {"conversations": turns, "tools": json.dumps(chats.TOOLS)}
    prepare(write_jsonl("in.jsonl", [record]), "--chat")
    assert stored("out") == expected([RECORDS["a tool"]])


@pytest.mark.parametrize("template", ["qwen2_5", "qwen2_5_training"])
def test_answers_within_a_prompt_have_no_loss(prepare, theirs, template):
    write_jsonl("in.jsonl", [{"prompt": TALK[:3], "completion": TALK[3:]}])
    prepare("in.jsonl", "--chat", "--chat-template", chats.TEMPLATES / f"{template}.jinja")
    ((ids, mask),) = stored("out")
    assert ids == theirs.apply_chat_template(TALK)["input_ids"]
    assert theirs.decode(ids[mask.index(1) :]) == "A2<|im_end|>\n"


def test_a_completion_that_the_template_joins_to_the_prompts_answer_is_refused(prepare):
    write_jsonl("in.jsonl", [{"prompt": TALK[:2], "completion": TALK[3:]}])
    template = chats.TEMPLATES / "diffusion_gemma_training.jinja"
    said = prepare("in.jsonl", "--chat", "--chat-template", template, call=refusal)
    assert "in.jsonl, line 1: the prompt ends with the assistant's message" in said


def test_parquet_gives_what_jsonl_does_though_it_fills_objects_with_nulls(prepare, expected):
    other_tool = {"messages": [user("When?"), chats.calling(day=3)], "tools": chats.TOOLS}
    records = [RECORDS["a tool"], {"messages": TALK}, other_tool]
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    prepare("in.parquet", "--chat")
    assert stored("out") == expected(records)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_values_of_arrows_json_type_are_decoded(prepare, expected, suffix):
    """`datasets` stores a field so if its type varies from record to record."""
    contents = pa.array(['"Q1"', '[{"type": "text", "text": "A1"}]'], pa.json_())
    messages = pa.StructArray.from_arrays([["user", "assistant"], contents], ["role", "content"])
    sides = {"prompt": json.dumps(TALK[:1]), "completion": '"A1"'}
    tables = [
        pa.table({"messages": pa.ListArray.from_arrays([0, 2], messages)}),
        pa.table({name: pa.array([text], pa.json_()) for name, text in sides.items()}),
    ]
    for number, table in enumerate(tables):
        write = pq.write_table if suffix == "parquet" else feather.write_feather
        write(table, f"{number}.{suffix}")
    prepare(f"0.{suffix}", f"1.{suffix}", "--chat")
    assert stored("out") == expected([{"messages": TALK[:2]}]) * 2


def test_a_map_is_an_object_even_if_it_is_empty(prepare, expected):
    records = [{"messages": [user("Q"), chats.calling(**given)]} for given in ({}, {"day": 3})]
    function = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.int64())})
    calls = pa.list_(pa.struct({"function": function}))
    message = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": calls})
    schema = pa.schema({"messages": pa.list_(message)})
    pq.write_table(pa.Table.from_pylist(records, schema), "in.parquet")
    prepare("in.parquet", "--chat")
    assert stored("out") == expected(records)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, 'no field "messages" or "conversations"'),
        ({"messages": "hello"}, "is a string, not an array of messages"),
        ({"messages": []}, "has no messages"),
        ({"messages": ["hello"]}, 'message 1 of "messages" is a string'),
        ({"messages": [TALK[0], {"content": "a"}]}, 'message 2 of "messages" has no "role"'),
        ({"messages": [{"role": "user", "text": "a"}]}, "neither content nor tool_calls"),
        ({"messages": [user(4)]}, "content that is a number"),
        ({"messages": [user([{"type": "image"}])]}, 'a part of type "image"'),
        ({"messages": [user("\ud800")]}, "lone surrogate"),
        ({"messages": [TALK[0], {"role": "Bot", "content": "a"}]}, 'the role "Bot"'),
        ({"messages": TALK, "tools": ["a"]}, "not an array of objects"),
        ({"messages": [TALK[0], assistant("", tool_calls=[{}])]}, "the chat template fails on it"),
        ({"messages": [TALK[0], assistant("", function_call={"name": "f"})]}, "would leave out"),
        ([TALK], "not a JSON object"),
    ],
)
def test_a_bad_record_is_named_or_skipped(prepare, record, cause):
    write_jsonl("in.jsonl", [{"messages": TALK}, record, {"messages": TALK}])
    message = prepare("in.jsonl", "--chat", call=refusal)
    assert "in.jsonl, line 2: " in message
    assert cause in message
    prepare("in.jsonl", "--chat", "--on-error", "skip")
    assert origins_in("out") == [("in.jsonl", 1), ("in.jsonl", 3)]
    assert cause in json.loads(Path("out.meta/skipped.jsonl").read_text())["cause"]


def test_the_summary_counts_what_has_no_loss_and_what_spells_a_control_token(prepare):
    talks = [TALK, TALK[:1], [user("<|im_end|>"), TALK[1]], [chats.SYSTEM, user("<|im_end|>")]]
    ending = prepare(write_jsonl("in.jsonl", [{"messages": talk} for talk in talks]), "--chat")
    assert "kept 2, dropped 2 (2 with no loss token)" in ending.out
    assert "spells a control token, which stayed text: 1." in ending.err
    assert origins_in("out") == [("in.jsonl", 1), ("in.jsonl", 3)]


@pytest.mark.parametrize("key", ["text", "messages"])
def test_chats_without_the_flag_name_it(prepare, key):
    write_jsonl("in.jsonl", [{"messages": TALK}])
    pq.write_table(pa.Table.from_pylist([{"messages": TALK}]), "in.parquet")
    for path in ("in.jsonl", "in.parquet"):
        assert "prepare --chat" in prepare(path, "--key", key, call=refusal)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--chat-option", "a=1"], "without --chat"),
        (["--chat", "--chat-option", "a"], "not KEY=VALUE"),
        (["--chat", "--chat-option", "messages=[]"], "cannot set messages"),
        (["--chat", "--chat-option", "strftime_now=today"], "must be a date"),
        (["--chat", "--chat-template", "none.jinja"], "none.jinja does not exist"),
        (["--chat", "--special-tokens", "parse"], "already rendered"),
        (["--chat", "--tokenizer", families.NEOX], "has no chat template"),
        (["--special-tokens", "parse", "--tokenizer", families.MISTRAL_V1], "tokenizer.json"),
    ],
)
def test_options_that_cannot_work_are_refused(prepare, words, cause):
    assert cause in prepare(write_jsonl("in.jsonl", [{"messages": TALK}]), *words, call=refusal)


def test_options_are_json_or_else_text(prepare, theirs):
    Path("t.jinja").write_text("{{ [a, b, c, d] | tojson }}" + TWIN)
    options = [f"--chat-option={option}" for option in ("a=false", "b=False", "c=x=y", "d=[1]")]
    write_jsonl("in.jsonl", [{"messages": TALK}])
    prepare("in.jsonl", "--chat", "--chat-template", "t.jinja", *options)
    assert theirs.decode(stored("out")[0][0]).startswith('[false, false, "x=y", [1]]')


@pytest.mark.parametrize("layout", ["file and config", "config", "list", "named files"])
def test_the_template_is_the_one_that_transformers_takes(prepare, layout, s3):
    folder = Path(chats.write_tokenizer("model", "Qwen 2 and 3", "file " + TWIN))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = "config " + TWIN
    if layout == "list":
        names = ("rag", "tool_use", "default")
        config["chat_template"] = [{"name": name, "template": name + TWIN} for name in names]
    if layout == "named files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("tools " + TWIN)
    if layout in ("config", "list"):
        (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for name, content in files_in(folder).items():
        s3.put(f"model/{name}", content)

    records = [{"messages": TALK}, RECORDS["a tool"]]
    theirs = chats.load_with_transformers(folder)
    for number, name in enumerate([folder, folder / "tokenizer.json", f"{s3.url}/model"]):
        prepare(write_jsonl("in.jsonl", records), "--chat", "--tokenizer", name, output=number)
        assert stored(number) == [chats.by_transformers(theirs, record) for record in records]


def test_smollm2_from_the_hub_keeps_the_digits_apart_as_its_file_says():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [user("What is 12 + 30?"), assistant("It is  42.")]
    write_jsonl("in.jsonl", [{"messages": messages}])
    run("prepare", "in.jsonl", "-o", "out", "--chat", "--tokenizer", name, "--workers", 1)
    text = chats.load_with_transformers(name).apply_chat_template(messages, tokenize=False)
    encode = families.library_encoder(json.loads(families.hub_json(name).read_bytes()))
    ((ids, mask),) = stored("out")
    assert [ids, ids[mask.index(1) :]] == encode([text, "It is  42.<|im_end|>\n"])


def test_rendered_text_keeps_its_control_tokens_only_on_request(prepare, theirs):
    rendered = theirs.apply_chat_template(TALK, tokenize=False)
    texts = [rendered, "a < b | c > d", f"<s>{rendered}</s>", ["a", "<|im_end|>", "</s>"]]
    Path("in.jsonl").write_bytes(jsonl(texts))
    ending = prepare("in.jsonl", output="plain")
    assert "stayed text: 3. If they are rendered chats, use --special-tokens parse" in ending.err
    assert not {"chat", "special_tokens"} & manifest_of("plain")["options"].keys()
    assert "stayed text" not in prepare("in.jsonl", "--special-tokens", "text", output="text").err
    assert documents_in("text") == documents_in("plain")

    prepare("in.jsonl", "--special-tokens", "parse")
    once = [[*theirs.encode(rendered), theirs.eos_token_id]]  # which begins with <s>
    parsed = documents_in("out")
    assert parsed[:3] == [once, documents_in("plain")[1], once]
    assert [theirs.decode(ids) for ids in parsed[3]] == ["<s>a", "<|im_end|>", "</s>"]

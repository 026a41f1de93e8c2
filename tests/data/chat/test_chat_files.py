"""Files of conversations as people save them, and which side each conversation is on."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import refused
from steadytrain.data.chat.forms import read_conversations
from steadytrain.errors import UsageError

TURNS = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Add\n\n1 é"},
    {"role": "assistant", "content": "2"},
]
FORMS = [
    {"messages": TURNS, "id": 7},
    {"Messages": [{"Role": turn["role"].title(), "Content": turn["content"]} for turn in TURNS]},
    {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]},
    {"messages": json.dumps(TURNS), "tools": None},
    {
        "system": "S",
        "conversations": [{"from": "human", "value": "Add\n\n1 é"}, {"from": "gpt", "value": "2"}],
    },
    {"system": "S", "prompt": "Add\n\n1 é", "completion": "2"},
    {"prompt": TURNS[:2], "completion": TURNS[2:]},
    {"system": "S", "instruction": "Add", "input": "1 é", "output": 2},
    {"system": "S", "instruction": "Add\n\n1 é", "input": float("nan"), "output": "2", "history": []},
    {"messages": {key: [turn[key] for turn in TURNS] for key in ("role", "content")}},
]
GOOD = json.dumps(FORMS[0], ensure_ascii=False)


def read(name):
    return [(place, found.messages, found.answers) for place, found, _ in read_conversations(Path(name))]


@pytest.mark.parametrize("record", FORMS)
def test_every_form_gives_the_same_messages(record):
    Path("one.json").write_text(json.dumps([record]))
    pq.write_table(pa.Table.from_pylist([record]), "one.parquet")
    assert read("one.json") == [("line 1", TURNS, (2,))]
    assert read("one.parquet") == [("row 1", TURNS, (2,))]


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("a.jsonl", f"\n{GOOD}\r\n\r\n{GOOD}".encode("utf-8-sig"), ["line 2", "line 4"]),
        ("a.json", f"{GOOD}\n{GOOD}\n".encode("utf-16"), ["line 1", "line 2"]),
        ("a.JSONL.GZ", gzip.compress(f"{GOOD}\n{GOOD}\n".encode()), ["line 1", "line 2"]),
        ("a.jsonl", f"[{GOOD}, {GOOD}]".encode(), ["line 1", "line 1, record 2"]),
        ("a.json", json.dumps([FORMS[5]] * 2, indent=2).encode(), ["line 2", "line 7"]),
    ],
)
def test_any_way_of_saving_gives_the_same_records(name, content, places):
    Path(name).write_bytes(content)
    assert read(name) == [(place, TURNS, (2,)) for place in places]


def test_parquet_adds_no_arguments_to_a_call():
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": 2}}]
    records = [{"messages": [TURNS[1], {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(records), "calls.parquet")
    assert [messages[1]["tool_calls"][0]["function"] for _, messages, _ in read("calls.parquet")] == calls


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (GOOD[:-9].encode(), "is not JSON"),
        (GOOD.encode("cp1252"), "not UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "b"}', "half of an escaped character"),
        (b'"text"', "must be an object"),
        (b'{"question": "a", "answer": "b"}', "This one has question, answer"),
        (b'{"messages": "hello"}', "must be a list"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        (b'{"messages": [{"role": "user", "text": "a"}]}', "has no content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        (b'{"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]}', "0 or 1"),
        (b'{"messages": [{"role": "gpt", "tool_calls": [{"name": "f", "arguments": "{"}]}]}', "JSON object"),
    ],
)
def test_a_record_that_does_not_fit_is_refused_with_its_line(line, said):
    Path("a.jsonl").write_bytes(f"{GOOD}\n\n".encode() + line + f"\n{GOOD}\n".encode())
    with pytest.raises(UsageError, match=f"a.jsonl, line 3: .*{said}"):
        read("a.jsonl")


def test_an_array_that_is_cut_off_is_refused():
    Path("a.json").write_text(f"[\n{GOOD},\n")
    with pytest.raises(UsageError, match="ends before its array does"):
        read("a.json")


@pytest.mark.parametrize("record", [FORMS[0], FORMS[4], FORMS[5], FORMS[7]])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_data_text_refuses_conversations_with_the_command_to_use(record, name):
    Path(name).write_text(json.dumps([record] if name == "a.json" else record))
    message = refused("train", "data=text", f"data.path={name}")
    assert f"train data=chat data.path={Path(name).absolute()} model=hf" in message
    assert any(f"'{field.lower()}'" in message for field in record)


@pytest.mark.extras
def test_a_record_without_an_answer_is_refused(chats):
    with pytest.raises(UsageError, match=r"line 2: The record has no answer.*fields are response"):
        chats.prepared([FORMS[0], {"instruction": "a", "response": "b"}])


@pytest.mark.extras
def test_a_folders_files_make_the_splits(chats):
    for at, name in enumerate(["part-0", "part-1", "eval", "test"]):
        chats.write([chats.turns(str(at), "b")], f"folder/{name}.jsonl")
    data = chats.prepared(template="words", path="folder")
    prompts = {split: [row[5] for row in chats.marked(data, split)] for split in data.splits}
    assert prompts == {"train": ["0", "1"], "valid": ["2"], "test": ["3"]}


def prompts_by_side(chats, records, **settings):
    data = chats.prepared(records, "closed", **{"valid_fraction": None} | settings)
    return [
        {records[at]["messages"][0]["content"].strip().lower() for at in chats.rows_of(data, split)}
        for split in ("train", "valid")
    ]


@pytest.mark.extras
def test_conversations_with_one_prompt_are_on_one_side_whatever_their_order_or_the_length(chats):
    spellings = [text for at in range(100) for text in (f"q {at}", f"Q {at}\n", f"q {at}")]
    records = [chats.turns(text, "a" * (1 + at % 40), str(at), "b") for at, text in enumerate(spellings)]
    train, valid = prompts_by_side(chats, records)
    assert train.isdisjoint(valid) and 8 <= len(valid) <= 12 and len(train | valid) == 100
    assert prompts_by_side(chats, records[::-1]) == [train, valid]
    shorter = prompts_by_side(chats, records, max_length=45, max_left_out=0.9)
    assert shorter[0] < train and shorter[1] <= valid


@pytest.mark.extras
def test_a_greeting_a_group_and_a_time(chats):
    records = [chats.turns("Hi", "Hi", str(at), "b") | {"Topic": at % 10, "day": at} for at in range(50)]
    with pytest.raises(UsageError, match=r"data\.group=false"):
        prompts_by_side(chats, records)

    def held_out(**settings):
        return list(chats.rows_of(chats.prepared(records, valid_fraction=0.1, **settings), "valid"))

    assert 4 <= len(held_out(group=False)) <= 6
    assert len({at % 10 for at in held_out(group="topic")}) == 1
    assert held_out(group=False, time="day") == [45, 46, 47, 48, 49]


@pytest.mark.extras
def test_a_held_out_file_that_repeats_training_prompts_is_refused(chats):
    chats.write(chats.sums(20)[:12], "folder/train.jsonl")
    chats.write(chats.sums(20)[10:], "folder/valid.jsonl")
    with pytest.raises(UsageError, match=r"20\.0% of the conversations of valid"):
        chats.prepared(path="folder")
    chats.prepared(path="folder", allow_overlap=True)
    chats.prepared(
        path="folder",
        files={
            "train": "train.jsonl",
            "valid": shutil.copy("folder/train.jsonl", Path("same.jsonl").absolute()),
        },
    )
    chats.write(chats.sums(3), "folder/valid.jsonl")
    with pytest.raises(UsageError, match=r"100\.0% of the conversations of valid"):
        chats.prepared(path="folder")

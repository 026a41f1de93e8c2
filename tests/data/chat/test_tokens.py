"""Which tokens of a conversation count: against texts written out in full, and against TRL."""

import json
import re
from pathlib import Path

import pytest

from steadytrain.errors import UsageError

pytestmark = pytest.mark.extras


TALK = ("Hi", "<think>a</think>Yes é", "Yes é", "<think>b</think>Hi", "More", "No ")
EXPECTED = {
    "chatml": [
        "<|start|>system\nS<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n{<think>a</think>Yes é<|end|>\n}"
        "<|start|>user\nYes é<|end|>\n<|start|>assistant\n{<think>b</think>Hi<|end|>\n}"
        "<|start|>user\nMore<|end|>\n<|start|>assistant\n{No <|end|>\n}"
    ],
    "headers": [
        "<s><|start|>system:S<|end|><|start|>user:Hi<|end|><|start|>assistant:{<think>a</think>Yes é<|end|>}"
        "<|start|>user:Yes é<|end|><|start|>assistant:{<think>b</think>Hi<|end|>}"
        "<|start|>user:More<|end|><|start|>assistant:{No<|end|>}"
    ],
    "brackets": [
        "<s>[S. Hi]{ <think>a</think>Yes é</s>}",
        "<s>[Hi] <think>a</think>Yes é</s>[S. Yes é]{ <think>b</think>Hi</s>}",
        "<s>[Hi] <think>a</think>Yes é</s>[Yes é] <think>b</think>Hi</s>[S. More]{ No </s>}",
    ],
    "closed": [
        "system:S<|end|>\nuser:Hi<|end|>\nassistant:{<think>a</think>Yes é<|end|>\n}user:Yes é<|end|>\n"
        "assistant:{<think>b</think>Hi<|end|>\n}user:More<|end|>\nassistant:{No <|end|>\n}"
    ],
    "reasoning": [
        "system:S<|end|>user:Hi<|end|>assistant:{<think>a</think>Yes é<|end|>}",
        "system:S<|end|>user:Hi<|end|>assistant:Yes é<|end|>user:Yes é<|end|>assistant:{<think>b</think>Hi<|end|>}",
        "system:S<|end|>user:Hi<|end|>assistant:Yes é<|end|>user:Yes é<|end|>assistant:Hi<|end|>"
        "user:More<|end|>assistant:{No <|end|>}",
    ],
    "open": [
        "<|user|>S<|user|>Hi<|bot|>{<think>a</think>Yes é<|user|>}Yes é<|bot|>{<think>b</think>Hi<|user|>}"
        "More<|bot|>{No <|user|>}"
    ],
    None: [
        "<s>### System:\nS\n\n### User:\nHi\n\n### Assistant:\n{<think>a</think>Yes é</s>}\n\n### User:\nYes é\n\n"
        "### Assistant:\n{<think>b</think>Hi</s>}\n\n### User:\nMore\n\n### Assistant:\n{No </s>}"
    ],
}


@pytest.mark.parametrize("family", EXPECTED)
def test_each_answer_counts_with_its_end_after_the_prompt_that_it_would_get(family, chats):
    records = [chats.turns(*TALK, system="S"), chats.turns("a", "b")]  # The second is padded.
    data = chats.prepared(records, family, stops=["<|user|>"] * (family == "open"))
    assert chats.marked(data)[:-1] == EXPECTED[family]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("prefilled", ["user:a<|end|>assistant:<think></think>{b<|end|>}"]),
        ("words", ["user:a\nassistant:{b\n</s>}"]),
    ],
)
def test_a_prompt_keeps_its_prefill_and_an_answer_without_an_end_gets_one(family, expected, chats):
    assert chats.marked(chats.prepared([chats.turns("a", "b")], family)) == expected


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        ("last_answer", "user:a<|end|>assistant:b<|end|>user:c<|end|>assistant:{<think>y</think>d<|end|>}"),
        ("all", "u{ser:a<|end|>assistant:b<|end|>user:c<|end|>assistant:d<|end|>user:e<|end|>}"),
    ],
)
def test_train_on(train_on, expected, chats):
    record = chats.turns("a", "<think>x</think>b", "c", "<think>y</think>d", "e")
    assert chats.marked(chats.prepared([record], "reasoning", train_on=train_on)) == [expected]


def test_a_greeting_a_weight_of_0_and_the_turns_of_a_prompt_are_context(chats):
    _, greeting, *rest = chats.turns("", "hi", "a", "b", "c", "d")["messages"]
    records = [
        {"messages": [greeting, rest[0], rest[1] | {"weight": 0}, *rest[2:]]},
        {"prompt": [greeting, *rest[:3]], "completion": rest[3:]},
    ]
    expected = "assistant:hi<|end|>user:a<|end|>assistant:b<|end|>user:c<|end|>assistant:{d<|end|>}"
    assert chats.marked(chats.prepared(records, "reasoning")) == [expected] * 2


def test_data_system_is_a_default_and_data_chat_template_replaces_the_models(chats):
    Path("mine.jinja").write_text(chats.TEMPLATES["reasoning"])
    system, records = 'Say "{{ é }}" \\n\n', [chats.turns("a", "b"), chats.turns("c", "d", system="S")]
    assert chats.marked(chats.prepared(records, chat_template="mine.jinja", system=system)) == [
        f"system:{system}<|end|>user:a<|end|>assistant:{{b<|end|>}}",
        "system:S<|end|>user:c<|end|>assistant:{d<|end|>}",
    ]


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_any_day(chats):
    template = "{{ strftime_now('%d %b %Y') }} " + chats.TEMPLATES["reasoning"]
    assert chats.marked(chats.prepared([chats.turns("a", "b")], template))[0].startswith("01 Jan 2025 user:")


CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALLING = [
    {"role": "user", "content": "Hot?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": {"degrees": 30}},
    {"role": "assistant", "content": "Yes"},
]
IN_SHAREGPT = [
    {"from": "human", "value": "Hot?"},
    {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Lima"}}'},
    {"from": "observation", "value": '{"degrees": 30}'},
    {"from": "gpt", "value": "Yes"},
]


def test_a_call_counts_and_its_result_does_not(chats):
    records = [
        {"messages": CALLING, "tools": TOOLS},
        {"conversations": IN_SHAREGPT, "tools": json.dumps(TOOLS)},
        {
            "messages": [CALLING[0], {"role": "assistant", "function_call": CALL["function"]}, *CALLING[2:]],
            "functions": [TOOLS[0]["function"]],
        },
    ]
    expected = (
        f"<s>### Tools:\n{json.dumps(TOOLS[0])}\n\n### User:\nHot?\n\n### Assistant:\n"
        '{<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call></s>}\n\n'
        '### Tool:\n{"degrees": 30}\n\n### Assistant:\n{Yes</s>}'
    )
    assert chats.marked(chats.prepared(records, chat_template="plain")) == [expected] * 3


@pytest.mark.parametrize(
    ("template", "record", "said"),
    [
        ("chatml", {"messages": CALLING}, "does not write a tool call"),
        ("chatml", {"messages": CALLING[::3], "tools": TOOLS}, "does not write the tools"),
        (
            "{{ messages[-1].content }}{{ '<think>' if add_generation_prompt }}",
            {"prompt": "a", "completion": "b"},
            "never closes it",
        ),
        ("brackets", {"messages": [CALLING[0], *CALLING[2:]]}, "does not write a message of the tool"),
        (
            "{{ messages[-1].content.split('</think>')[-1] }}",
            {"prompt": "?", "completion": "<think>because</think>b"},
            "its reasoning",
        ),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }}",
            {"prompt": "a", "completion": "b", "system": "S"},
            "No system",
        ),
    ],
)
def test_a_template_that_would_drop_a_part_is_refused_with_advice_that_works(template, record, said, chats):
    with pytest.raises(UsageError, match=rf"chats.jsonl, line 1: .*{said}.*data.chat_template=plain"):
        chats.prepared([record], template)
    chats.prepared(chat_template="plain")


def test_a_long_conversation_keeps_its_whole_answers_and_the_rest_is_counted(chats, caplog):
    records = [chats.turns(str(at), "b") for at in range(40)]
    records += [chats.turns("a", "b", "c", "d" * 50), chats.turns("e" * 50, "f"), chats.turns("g", " ")]
    records += [chats.turns("h", "i<|end|>j"), chats.turns("k", "l<|end|>")]
    rows = chats.marked(chats.prepared(records, "closed", max_length=40))
    assert rows[40:] == ["user:a<|end|>\nassistant:{b<|end|>\n}", "user:k<|end|>\nassistant:{l<|end|>}"]
    assert (
        "4 of the 46 answers of train (8.7%) are left out: 2 end after data.max_length=40, the first in chats.jsonl, "
        "line 41; 1 are empty, the first in chats.jsonl, line 43; 1 hold an end token"
    ) in caplog.text


def test_leaving_much_out_is_refused_with_the_length_that_fits(chats):
    records = [chats.turns("a", "b"), chats.turns("c", "d", *["e" * 400] * 4), chats.turns("f", "g" * 30)]
    with pytest.raises(UsageError, match="3 of the 5 answers") as refusal:
        chats.prepared(records, "closed", max_length=21)
    length, share = re.search(
        r"max_length=(\d+) all would fit.\n.*max_left_out=(.+)", str(refusal.value)
    ).groups()
    assert max(
        len(ids)
        for rows in chats.rows_of(chats.prepared(None, "closed", max_length=int(length))).values()
        for ids, _ in rows
    ) == int(length)
    assert len(chats.marked(chats.prepared(None, "closed", max_length=21, max_left_out=float(share)))) == 2


@pytest.mark.parametrize(
    "family", ["llama3", "llama3_1", "gemma3", "qwen2_5", "smollm2", "mistral", "phi4", "cohere"]
)
def test_published_templates_give_the_labels_of_trls_marked_versions(family, chats):
    import trl

    own, marked = (
        Path(trl.__path__[0], "chat_templates", f"{family}{end}.jinja").read_text()
        for end in ("", "_training")
    )
    marks = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", own)))
    records = [chats.turns(*TALK, system="Be brief."), chats.turns(*TALK[:4])]
    if family == "qwen2_5":
        call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Lima"}}}
        calling = [
            CALLING[0],
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "30"},
            CALLING[3],
        ]
        records.append({"messages": calling, "tools": TOOLS})
    data = chats.prepared(records, own, marks=marks)
    for record, rows in zip(records, chats.rows_of(data).values(), strict=True):
        theirs = data.template.tokenizer.apply_chat_template(
            record["messages"], record.get("tools"), chat_template=marked, return_assistant_tokens_mask=True
        )
        pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
        assert rows == [(theirs["input_ids"], [token if counts else -100 for token, counts in pairs])]


@pytest.mark.network
@pytest.mark.corpora
@pytest.mark.parametrize("form", ["prompt and completion", "messages"])
def test_the_labels_of_the_instructions_are_trls(form, chats, corpora):
    import datasets
    import transformers
    import trl

    from steadytrain.data.chat import Conversations
    from steadytrain.huggingface.source import Source

    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", corpora / "instructions" / "instruction-data.json"
    data = Conversations(path=str(path), valid_fraction=0, pretrained=Source(name, None, None, False))
    data.prepare()
    records = [
        chats.turns(f"{record['instruction']}\n\n{record['input']}".removesuffix("\n\n"), record["output"])
        for record in json.loads(path.read_text())
    ]
    if form != "messages":
        records = [
            {"prompt": record["messages"][:1], "completion": record["messages"][1:]} for record in records
        ]
    trainer = trl.SFTTrainer(
        chats.model_of(),
        trl.SFTConfig("trl", use_cpu=True, report_to="none", assistant_only_loss=form == "messages"),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
    )
    assert len(trainer.train_dataset) == 1100
    assert list(chats.rows_of(data).values()) == [
        [(row["input_ids"], row["labels"])] for row in trainer.train_dataset
    ]

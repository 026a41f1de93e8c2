"""Tiny chat models with a tokenizer of bytes, templates of several families, and conversations for them."""

import json
import random
from itertools import groupby
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from helpers import COMMON
from steadytrain.contracts import Mean, Shard, Task
from steadytrain.data.chat import Conversations
from steadytrain.huggingface.source import Source

MARKS = ["<|start|>", "<|end|>", "<|user|>", "<|bot|>", "<think>", "</think>"]
_EACH = "{% for m in messages %}"
_ASKING = "{% endfor %}{% if add_generation_prompt %}"
_THOUGHT_ONLY_LAST = "(m.content if loop.last else m.content.split('</think>')[-1])"
TEMPLATES = {
    # ChatML: a line end follows the end of the turn, and there is a system prompt by default.
    "chatml": "{% if messages[0].role != 'system' %}{{ '<|start|>system\\nBe kind.<|end|>\\n' }}{% endif %}"
    + f"{_EACH}{{{{ '<|start|>' + m.role + '\\n' + m.content + '<|end|>\\n' }}}}"
    + f"{_ASKING}{{{{ '<|start|>assistant\\n' }}}}{{% endif %}}",
    # Llama 3's kind: it writes the start token itself, and trims.
    "headers": f"{{{{ bos_token }}}}{_EACH}{{{{ '<|start|>' + m.role + ':' + m.content | trim + '<|end|>' }}}}"
    + f"{_ASKING}<|start|>assistant:{{% endif %}}",
    # Mistral's kind: no prompt of its own, the padding token as the end, and the system prompt only in a last question.
    "brackets": "{{ bos_token }}{% set system = messages[0].content + '. ' if messages[0].role == 'system' else '' %}"
    + f"{_EACH}{{% if m.role == 'user' %}}[{{{{ system if loop.last }}}}{{{{ m.content }}}}]"
    + "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}",
    # Phi-3's kind: the whole conversation gets an end of its own.
    "closed": f"{_EACH}{{{{ m.role + ':' + m.content + '<|end|>\\n' }}}}{_ASKING}assistant:{{% else %}}{{{{ eos_token }}}}{{% endif %}}",
    # Qwen3's kind: earlier turns lose their reasoning.
    "reasoning": f"{_EACH}{{{{ m.role + ':' + {_THOUGHT_ONLY_LAST} + '<|end|>' }}}}{_ASKING}assistant:{{% endif %}}",
    # The prompt ends in something that the written turn lacks.
    "prefilled": f"{_EACH}{{{{ m.role + ':' + m.content + '<|end|>' }}}}{_ASKING}assistant:<think></think>{{% endif %}}",
    # GLM's kind: the next turn's opening ends an answer.
    "open": f"{_EACH}{{{{ ('<|bot|>' if m.role == 'assistant' else '<|user|>') + m.content }}}}{_ASKING}<|bot|>{{% endif %}}",
    "words": f"{_EACH}{{{{ m.role + ':' + m.content + '\\n' }}}}{_ASKING}assistant:{{% endif %}}",
}


def tokenizer(template=None, marks=MARKS):
    """It adds a start token to any text, and has no padding token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(["<s>", "</s>", *alphabet])}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    made.add_tokens(list(marks), special_tokens=True)
    made.chat_template = template
    return made


def model_of(kind="llama", **changes):
    """Its weights are large, so that what a token attends to matters."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 320, "max_position_embeddings": 512, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    usual = transformers.AutoConfig.for_model(kind)
    optional = {"num_key_value_heads": 2, "head_dim": 8, "moe_intermediate_size": 16, "num_local_experts": 8}
    sizes |= {key: value for key, value in optional.items() if hasattr(usual, key)}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | changes)
    )


class AsInTheirDocs(Task):
    def step(self, model, batch):
        return Mean(model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss)


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + messages}


def sums(count):
    """Conversations of one to three answers, each with reasoning."""
    draw = random.Random(0)
    asked = ([(first, draw.randrange(1000)) for _ in range(1 + first % 3)] for first in range(count))
    return [
        turns(*(text for a, b in pairs for text in (f"{a} + {b}?", f"<think>add</think>{a + b}")))
        for pairs in asked
    ]


def write(records, path="chats.jsonl"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def tiny(template="chatml", records=None, kind="llama", **changes):
    """Saves a model and conversations, and returns the overrides that train the one on the other."""
    model_of(kind, **changes).save_pretrained("base")
    tokenizer(TEMPLATES.get(template, template)).save_pretrained("base")
    write(records or sums(24))
    return "data=chat", "data.path=chats.jsonl", "model=hf", "model.name=base", "data.batch_size=4", *COMMON


def prepared(records=None, template="chatml", path="chats.jsonl", stops=(), marks=MARKS, **settings):
    """The data alone, by default with nothing held out."""
    transformers.LlamaConfig(eos_token_id=None).save_pretrained("base")
    (made := tokenizer(TEMPLATES.get(template, template), marks)).save_pretrained("base")
    transformers.GenerationConfig(eos_token_id=made.convert_tokens_to_ids([*stops, "</s>"])).save_pretrained(
        "base"
    )
    if records is not None:
        write(records, path)
    settings = {"valid_fraction": None if Path(path).is_dir() else 0} | settings
    data = Conversations(path=path, pretrained=Source("base", None, None, False), **settings)
    data.prepare()
    return data


def rows_of(data, split="train"):
    """By conversation, each row's ids and labels, as the batches have them."""
    found = {}
    for batch in data.stream(split, 0, Shard()).one_pass():
        columns = (batch.data[name] for name in ("input_ids", "labels", "attention_mask"))
        rows = iter(zip(*columns, strict=True))
        assert (batch.data["labels"][batch.data["attention_mask"] == 0] == -100).all()
        for sample, count in zip(batch.samples, batch.data["row_counts"], strict=True):
            mine = (next(rows) for _ in range(count))
            found[sample] = [
                (ids[mask > 0].tolist(), labels[mask > 0].tolist()) for ids, labels, mask in mine
            ]
    return dict(sorted(found.items()))


def marked(data, split="train"):
    """Every row as text, with its counted tokens in braces."""

    def text(ids, labels):
        assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
        runs = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0)
        pieces = (
            (counts, data.template.tokenizer.decode([token for token, _ in run])) for counts, run in runs
        )
        return "".join(f"{{{piece}}}" if counts else piece for counts, piece in pieces)

    return [text(*row) for rows in rows_of(data, split).values() for row in rows]

"""Tiny models of transformers', built from a config, with data for each; and a user's own code around one."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from steadytrain.contracts import Task
from toys import draw_bars

WORDS = ["<pad>", "</s>", "<unk>", *"the a cat dog bird sees likes good bad red blue".split()]  # noqa: SIM905
CONFIGS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=16, n_positions=16, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
        )
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=16, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
    "distilbert": lambda: transformers.DistilBertForMaskedLM(
        transformers.DistilBertConfig(
            vocab_size=16, max_position_embeddings=8, dim=16, hidden_dim=16, n_layers=1, n_heads=2
        )
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=7)
    ),
}


def sentences(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS[3:], k=draw.randint(2, 9))) for _ in range(count)]


def tokenizer():
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def tiny(kind):
    """Saves the model in a folder of that name, and returns the overrides that train it."""
    torch.manual_seed(0)
    CONFIGS[kind]().save_pretrained(kind)
    if kind == "resnet":
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(kind)
    else:
        tokenizer().save_pretrained(kind)
    return (*write_data(kind), "model=hf", f"model.name={kind}")


def write_data(kind):
    lines = sentences(40)
    if kind == "resnet":
        draw_bars("bars", 10)
        return "data=image_folder", "data.path=bars", "data.batch_size=4"
    if kind == "distilbert":
        Path("table.csv").write_text(
            "text,animal\n" + "".join(f"{line},{'cat' if 'cat' in line else 'other'}\n" for line in lines)
        )
        return (
            "data=table",
            "data.path=table.csv",
            "data.text=text",
            "data.target=animal",
            "data.batch_size=8",
        )
    if kind == "t5":
        Path("pairs.txt").write_text("".join(f"{line}\t{' '.join(line.split()[::-1])}\n" for line in lines))
        return "data=parallel_text", "data.path=pairs.txt", "data.batch_size=8"
    Path("text.txt").write_text("\n".join(lines))
    return "data=text", "data.path=text.txt", "data.window=8", "data.batch_size=4"


def collate(texts):
    batch = tokenizer()(texts, padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return batch


class AsInTheirDocs(Task):
    def step(self, model, batch):
        return model(**batch.to(model.device))

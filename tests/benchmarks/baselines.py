"""Idiomatic PyTorch for the same jobs, with fused optimizers where torch has them."""

import math
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


def matmul_gflops():
    """The machine's float32 rate, by the faster of torch's two libraries."""
    left, right = torch.randn(2, 2048, 2048)

    def rate(multiply):
        multiply()
        started = time.perf_counter()
        for _ in range(5):
            multiply()
        return 5 * 2 * 2048**3 / (time.perf_counter() - started) / 1e9

    onednn = torch.backends.mkldnn.is_available() and rate(
        lambda: F.linear(left.to_mkldnn(), right.to_mkldnn())
    )
    return {"default": rate(lambda: left @ right), "best": max(onednn, rate(lambda: left @ right))}


class WordLSTM(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.head, self.drop = (
            nn.Embedding(10_000, 200),
            nn.Linear(200, 10_000),
            nn.Dropout(dropout),
        )
        self.lstm = nn.LSTM(200, 200, 2, dropout=dropout)
        for weight in (self.embedding.weight, self.head.weight):
            nn.init.uniform_(weight, -0.1, 0.1)

    def losses(self, columns, steps=None):
        state = None
        for start in range(0, len(columns) - 1, 35)[:steps]:
            window = columns[start : start + 36]
            hidden, state = self.lstm(self.drop(self.embedding(window[:-1])), state)
            state = tuple(part.detach() for part in state)
            yield (
                F.cross_entropy(self.head(self.drop(hidden)).flatten(0, 1), window[1:].flatten()),
                len(window) - 1,
            )


def ptb(folder, dropout, steps=None):
    """With `steps`, tokens per second over their second half; otherwise one epoch's validation perplexity."""
    ids, splits = {}, {}
    for split in ("train", "valid"):
        words = Path(folder, f"ptb.{split}.txt").read_text().replace("\n", " <eos> ").split()
        tokens = torch.tensor([ids.setdefault(word, len(ids)) for word in words])
        splits[split] = tokens[: len(tokens) // 20 * 20].view(20, -1).t().contiguous()
    torch.manual_seed(0)
    model, times = WordLSTM(dropout), []
    optimizer = torch.optim.SGD(model.parameters(), lr=20)
    for loss, _ in model.losses(splits["train"], steps):
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        times.append(time.perf_counter())
    if steps:
        return 700 * (steps // 2) / (times[-1] - times[-1 - steps // 2])
    with torch.no_grad():
        total = sum(loss.item() * length for loss, length in model.eval().losses(splits["valid"]))
    return math.exp(total / (len(splits["valid"]) - 1))


def multi30k(folder, steps):
    """Target tokens per second, on shuffled padded batches. 0 pads, 1 is unknown, 2 starts and ends."""

    def encode(language):
        lines = [
            line.split() for line in Path(folder, f"train.lc.norm.tok.{language}").read_text().splitlines()
        ]
        common = Counter(word for line in lines for word in line).most_common(7997)
        ids = {word: index + 3 for index, (word, _) in enumerate(common)}
        return [torch.tensor([2, *(ids.get(word, 1) for word in line), 2]) for line in lines]

    sides = encode("en"), encode("de")
    core = nn.Transformer(128, 4, 2, 2, 256, dropout=0.1, batch_first=True)
    source_table, target_table, positions, head = (
        nn.Embedding(8000, 128),
        nn.Embedding(8000, 128),
        nn.Embedding(64, 128),
        nn.Linear(128, 8000),
    )
    weights = list(nn.ModuleList([core, source_table, target_table, positions, head]).parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-3, fused=True)
    for step, rows in enumerate(torch.randperm(len(sides[0])).split(64)[:steps]):
        if step in (0, steps // 2):
            started, count = time.perf_counter(), 0
        source, target = (
            nn.utils.rnn.pad_sequence([side[row] for row in rows], batch_first=True) for side in sides
        )
        source, inputs, wanted = source[:, 1:], target[:, :-1], target[:, 1:]
        hidden = core(
            source_table(source) + positions.weight[: source.shape[1]],
            target_table(inputs) + positions.weight[: inputs.shape[1]],
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(inputs.shape[1]),
            src_key_padding_mask=source == 0,
            memory_key_padding_mask=source == 0,
            tgt_is_causal=True,
        )
        optimizer.zero_grad()
        F.cross_entropy(head(hidden).flatten(0, 1), wanted.flatten(), ignore_index=0).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        count += (wanted != 0).sum().item()
    return count / (time.perf_counter() - started)


class CharacterGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.norm = (
            nn.Embedding(65, 128),
            nn.Embedding(64, 128),
            nn.LayerNorm(128, bias=False),
        )
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
            )
            for _ in range(4)
        )
        self.mask = nn.Transformer.generate_square_subsequent_mask(64)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(
                    weight, std=0.02 / 8**0.5 if "out_proj" in name or "linear2" in name else 0.02
                )

    def forward(self, windows):
        values = self.tokens(windows[:, :-1]) + self.positions.weight
        for layer in self.layers:
            values = layer(values, self.mask, is_causal=True)
        return F.cross_entropy(
            F.linear(self.norm(values), self.tokens.weight).flatten(0, 1), windows[:, 1:].flatten()
        )


def shakespeare(folder):
    """nanoGPT's CPU recipe. Returns the loss over the whole validation split."""
    text = Path(folder, "input.txt").read_text()
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    train, valid = torch.tensor([ids[character] for character in text]).tensor_split([int(0.9 * len(text))])
    torch.manual_seed(0)
    model = CharacterGPT()
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (
            (step + 1) / 100 if step < 100 else 0.55 + 0.45 * math.cos(math.pi * (step - 100) / 1900)
        ),
    )
    for _ in range(2000):
        optimizer.zero_grad()
        model(train[torch.randint(len(train) - 64, (12, 1)) + torch.arange(65)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    windows = valid.unfold(0, 65, 64)
    with torch.no_grad():
        return sum(model(part).item() * len(part) for part in windows.split(64)) / len(windows)

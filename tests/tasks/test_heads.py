"""Text tasks fuse the output layer with the loss only where that changes nothing."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from steadytrain.models import LSTM, Seq2Seq
from steadytrain.tasks import Language, Translation


class Adapted(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden) + hidden[..., :1].exp() * torch.arange(self.out_features)


def hooked(head):
    head.register_forward_hook(lambda module, inputs, logits: 30 * logits)
    return head


HEADS = {
    "hook": hooked,
    "subclass": lambda head: Adapted(head.in_features, head.out_features),
    "wrapper": lambda head: nn.Sequential(head, nn.Softplus()),
}


@pytest.mark.parametrize("change", HEADS.values(), ids=HEADS)
def test_language_and_translation_go_through_the_heads_forward(change):
    torch.manual_seed(0)
    tokens, targets = torch.randint(1, 11, (2, 3, 5))
    model = LSTM(11, 8, 8, 1, unigram_bias=False).eval()
    model.head = change(model.head)
    output = Language(None).step(model, {"input": tokens, "target": targets, "count": 15})
    torch.testing.assert_close(output.objective / 15, F.cross_entropy(model(tokens).mT, targets))

    model, mask = Seq2Seq(source_vocab_size=11, vocab_size=11, width=8, heads=2).eval(), tokens > 0
    model.head = change(model.head)
    task = Translation(source_tokenizer=None, tokenizer=SimpleNamespace(eos=0), references=None)
    output = task.step(
        model, {"source": tokens, "source_mask": mask, "target": targets, "real": torch.arange(15)}
    )
    logits = model(tokens, mask, F.pad(targets[:, :-1], (1, 0)))
    torch.testing.assert_close(output.objective / 15, F.cross_entropy(logits.mT, targets))

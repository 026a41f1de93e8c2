import pytest
import torch

from helpers import record, train
from steadytrain.data.text.tokenizers import Vocabulary
from steadytrain.models import AWDLSTM, LSTM, Transformer
from steadytrain.tasks import Language

RATES = ("output_dropout", "hidden_dropout", "input_dropout", "word_dropout", "weight_dropout")


def awd(**settings):
    torch.manual_seed(0)
    return AWDLSTM(50, 40, 60, 2, **{**dict.fromkeys(RATES, 0.0), **settings})


def lstm_inputs(model, tokens):
    seen = []
    for layer in model.lstms:
        layer.register_forward_pre_hook(
            lambda layer, arguments: seen.append((arguments[0], layer.weight_hh_l0))
        )
    return seen, model.features(tokens)


@pytest.mark.parametrize(("sizes", "count"), [((400, 1150, 3), 24_221_600), ((200, 400, 2), 3_454_800)])
def test_parameter_counts(sizes, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in AWDLSTM(10_000, *sizes).parameters()) == count


@pytest.mark.parametrize("rate", RATES[:3])
def test_locked_dropout_has_one_mask_for_all_time_steps(rate):
    seen, features = lstm_inputs(awd(**{rate: 0.5}), torch.randint(50, (30, 9)))
    places = {
        "input_dropout": seen[0][0],
        "hidden_dropout": seen[1][0],
        "output_dropout": features.hidden.transpose(0, 1),
    }
    for name, place in places.items():
        assert ((place == 0) == (place[0] == 0)).all()
        assert (place == 0).float().mean().item() == pytest.approx(0.5 if name == rate else 0, abs=0.05)


def test_word_dropout_drops_every_use_of_a_word():
    model, tokens = awd(word_dropout=0.5), torch.randint(50, (30, 20))
    embedded = lstm_inputs(model, tokens)[0][0][0].transpose(0, 1)
    gone = (embedded == 0).all(-1)
    assert 10 < len(tokens[gone].unique()) < 40
    assert not set(tokens[gone].tolist()) & set(tokens[~gone].tolist())
    torch.testing.assert_close(embedded[~gone], 2 * model.embedding(tokens)[~gone])


def test_weight_dropout_masks_the_recurrent_weights_and_their_gradient():
    model = awd(weight_dropout=0.5)
    seen, features = lstm_inputs(model, torch.randint(50, (4, 9)))
    features.hidden.sum().backward()
    for layer, (_, used) in zip(model.lstms, seen, strict=True):
        assert (used == 0).float().mean().item() == pytest.approx(0.5, abs=0.03)
        assert torch.equal(layer.weight_hh_l0.grad == 0, used == 0)
        assert (layer.weight_hh_l0 != 0).all()


def test_the_penalties_are_optimised_but_not_reported():
    model, tokens = awd(alpha=2.0, beta=3.0), torch.randint(50, (4, 10))
    output = Language(Vocabulary("word")).step(
        model, {"input": tokens[:, :-1], "target": tokens[:, 1:], "count": 36}
    )
    hidden = model.features(tokens[:, :-1]).hidden
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    torch.testing.assert_close(output.loss.sum() / 36, loss)
    penalty = 2 * hidden.square().mean() + 3 * (hidden[:, 1:] - hidden[:, :-1]).square().mean()
    torch.testing.assert_close(output.objective / 36, loss + penalty)


@pytest.mark.parametrize("model", [AWDLSTM(50, 8, 12, 2), LSTM(50, 8, 12, 2)], ids=["awd", "lstm"])
def test_carried_state_continues_the_sequence(model):
    tokens = torch.randint(50, (3, 10))
    first = model.eval().features(tokens[:, :4])
    torch.testing.assert_close(
        model.features(tokens[:, 4:], first.state).hidden, model.features(tokens).hidden[:, 4:]
    )


def test_the_transformer_is_causal_and_knows_order():
    torch.manual_seed(0)
    model = Transformer(50, 16, layers=1, heads=2)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    logits = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9], [2, 1, 3, 4]]))
    torch.testing.assert_close(logits[0, :3], logits[1, :3])
    assert not torch.allclose(logits[0, 3], logits[2, 3], atol=1e-4)


@pytest.mark.corpora
def test_a_shrunk_awd_lstm_matches_the_authors_code_after_one_epoch(corpora):
    shrunk = (
        "model.embedding_size=200",
        "model.hidden_size=400",
        "model.layers=2",
        "trainer.max_epochs=1",
        "trainer.test=false",
    )
    log = train("experiment=awd_lstm_ptb", f"data.path={corpora / 'ptb'}", *shrunk, "run_dir=run").err
    for fact in ("10,000 types", "929,589", "73,760", "82,430", "3,454,800 parameters"):
        assert fact in log
    assert 260 < record("run")["metrics"]["val/ppl"] < 340

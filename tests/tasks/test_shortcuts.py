"""Each shortcut must give the loss and gradients of the padded batch, as the model itself computes them."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from steadytrain.kernels.linear import use_faster_linear
from steadytrain.kernels.packing import pack
from steadytrain.tasks.shortcuts import PACKED_MODELS, sound_shortcuts, token_losses

TRIAL = list(range(10, 27))


def random_rows(seed):
    """Short and long rows, of which most begin as an earlier one does. One is a copy, and one is another's opening."""
    draw, rows = random.Random(seed), [[5, 6]]
    for _ in range(7):
        opening = draw.choice(rows)[: draw.choice([0, 3, 40, 200])]
        rows.append(opening + draw.choices(range(300), k=draw.choice([2, 9, 30, 150])))
    return draw.sample([*rows, rows[3], rows[4][:2]], 10)


def padded(rows):
    ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    is_context = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)) < 0.4
    return {
        "input_ids": ids.clamp(min=1),
        "attention_mask": (ids >= 0).long(),
        "labels": ids.masked_fill(is_context, -100),
    }


def assert_as_padded(model, shortcuts, seed=0):
    batch, weights = (
        padded(random_rows(seed)),
        [weight for weight in model.parameters() if weight.requires_grad],
    )
    own, tokens = model(**batch, use_cache=False).loss, token_losses(model, batch, shortcuts)
    ours = tokens.objective / len(tokens.losses)
    assert ours.item() == pytest.approx(own.item(), rel=1e-5)
    gradients = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in (ours, own))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_packed_attention_is_each_rows_own_and_a_shared_opening_is_there_once(seed):
    rows = random_rows(seed)
    inputs, paths = pack(rows, torch.device("cpu"), 32)
    openings = {tuple(row[: at + 1]) for row in rows for at in range(len(row))}
    assert inputs["input_ids"].shape == (1, -(-len(openings) // 32) * 32)
    parts = torch.randn(
        3, 1, 2, inputs["input_ids"].shape[1], 4, generator=torch.Generator().manual_seed(seed)
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    together = attend(*parts, attn_mask=inputs["attention_mask"], scale=0.7)
    for row, path in zip(rows, paths, strict=True):
        assert inputs["input_ids"][0, path].tolist() == row
        assert inputs["position_ids"][0, path].tolist() == list(range(len(row)))
        torch.testing.assert_close(
            together[:, :, path], attend(*parts[..., path, :], is_causal=True, scale=0.7)
        )
    with pytest.raises(TypeError, match="cannot take packed rows"):
        torch.add(torch.zeros(1), inputs["attention_mask"])


@pytest.mark.extras
@pytest.mark.parametrize("kind", PACKED_MODELS)
def test_every_kind_of_model_that_may_be_packed(kind, chats):
    model = chats.model_of(kind).eval()
    assert sound_shortcuts(model, TRIAL) == ["packing", "head"]
    for shortcuts in ["packing", "head"], ["packing"], ["head"], []:
        assert_as_padded(model, shortcuts)


@pytest.mark.extras
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}])
def test_with_lora_and_checkpointing(settings, chats):
    import peft

    model = chats.model_of(hidden_size=128, intermediate_size=256, initializer_range=0.05)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    )
    use_faster_linear(model.train())
    shortcuts = sound_shortcuts(model, TRIAL)
    assert shortcuts == ["packing", "head"][: 1 if "target_modules" in settings else 2]
    assert_as_padded(model, shortcuts)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("mistral", {"sliding_window": 20}, ["packing", "head"]),  # but not for this batch, which is longer
        ("granite", {"logits_scaling": 1.0001}, ["packing"]),
        ("gemma2", {}, []),  # which squashes its logits
        ("llama", {"attn_implementation": "eager"}, ["head"]),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, []),
        ("bloom", {}, ["head"]),
    ],
)
def test_other_models_take_only_what_is_sound(kind, changes, expected, chats):
    model = chats.model_of(kind, **changes).eval()
    assert sound_shortcuts(model, TRIAL) == expected
    assert_as_padded(model, expected)


@pytest.mark.extras
@pytest.mark.parametrize("shorter_by", [0, 1])
def test_rotary_embeddings_that_change_with_the_length(shorter_by, chats):
    switch = max(map(len, random_rows(0))) - shorter_by
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = chats.model_of("phi3", original_max_position_embeddings=switch, rope_parameters=rope)
    assert_as_padded(model.eval(), ["packing", "head"])


@pytest.mark.extras
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_trial_finds_a_listed_model_that_mixes_rows(dtype, chats, monkeypatch):
    model = chats.model_of().to(dtype)
    assert sound_shortcuts(model, TRIAL) == ["packing", "head"]
    layer = type(model.model.layers[0].mlp)

    def with_the_token_before(self, hidden, forward=layer.forward):
        return forward(self, hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1)))

    with_the_token_before.__module__ = layer.__module__  # as a later release of transformers might have it
    monkeypatch.setattr(layer, "forward", with_the_token_before)
    assert sound_shortcuts(model, TRIAL) == ["head"]


@pytest.mark.extras
def test_a_model_with_a_users_hook_takes_none(chats):
    model = chats.model_of()
    model.model.embed_tokens.register_forward_hook(lambda *arguments: None)
    assert sound_shortcuts(model, TRIAL) == []

"""The layers policy against a plain loop, and the promise that a policy which only reads changes no bit."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import (
    LANGUAGE,
    POINTS,
    command,
    comparable,
    lines,
    plain_batches,
    seeded,
    state,
    train,
    two_processes,
)
from methods import PLAIN, Adversarial, Pair
from steadytrain.contracts import Policy
from steadytrain.data import Datasets
from steadytrain.engine import Trainer
from steadytrain.engine.lifecycle import start_policies
from steadytrain.engine.optimizers import ScheduledOptimizer
from steadytrain.optim import Constant
from steadytrain.policies import Layers
from steadytrain.runs import Checkpoints, RunFolder
from steadytrain.tasks import Classification
from steadytrain.updates import SAM, Alternating
from toys import Points


class Awkward(nn.Module):
    """Defined out of order, with a tied weight, a frozen layer, a sparse gradient and a checkpoint."""

    def __init__(self, sparse=False):
        super().__init__()
        self.head, self.tied, self.first = nn.Linear(4, 3), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.frozen, self.table = nn.Linear(4, 4).requires_grad_(False), nn.Embedding(2, 4, sparse=sparse)
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x):
        x = self.frozen(self.first(x) + self.table((x[:, 0] > 0).long()))
        x = checkpoint(lambda x: self.tied(x).tanh(), x, use_reentrant=False)
        return self.head(self.tied(x)) * self.gain


def logged(model, policy, task=None, critic=None, **settings):
    """The layers' values in each logged step of an epoch of SGD."""
    data = Datasets(train=Points(90, 0), valid=Points(9, 1), batch_size=16, shuffle=False)
    data.prepare()
    sgd, found = torch.optim.SGD((model.generator if critic else model).parameters(), lr=0.1), []
    settings = {"max_epochs": 1, "log_every": 1, "clip_norm": 0.2, "device": "cpu"} | settings
    trainer = Trainer(
        *(model, task or Classification(), data, sgd, Constant(sgd), Checkpoints(folder=RunFolder("run"))),
        policies={"it": policy},
        optimizers=critic and {"critic": ScheduledOptimizer(critic, Constant(critic), 1e-3)},
        **settings,
    )
    trainer.metrics_log.listen(lambda axis, step, epoch, values: axis == "step" and found.append(values))
    start_policies(trainer)
    trainer.run()
    return found


def of_layers(line):
    return {tag[7:-5]: value for tag, value in line.items() if tag.startswith("layers/")}


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def plain_step(model, inputs, labels):
    """Takes a step as `logged` does, and returns what the policy should say of it."""
    names = ("first", "table", "frozen", "tied", "head", "model")
    layers = {name: model if name == "model" else getattr(model, name) for name in names}
    own = {name: list(layer.parameters(recurse=False)) for name, layer in layers.items()}
    outputs, before = {layer: [] for layer in layers.values()}, {name: joined(own[name]) for name in own}
    hooks = [
        layer.register_forward_hook(lambda layer, _, out: outputs[layer].append(out)) for layer in outputs
    ]
    loss = F.cross_entropy(model(inputs), labels)
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    loss.backward()
    grads = {name: joined(weight.grad for weight in own[name]) for name in own if name != "frozen"}
    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    expected = {}
    for name, layer in layers.items():
        expected[f"weight/{name}"] = before[name].square().mean().sqrt()
        if name in grads:
            expected[f"gradient/{name}"] = grads[name].norm()
            expected[f"update/{name}"] = (joined(own[name]) - before[name]).norm() / before[name].norm()
        expected[f"activation/{name}"] = joined(outputs[layer]).square().mean().sqrt()
        expected[f"peak/{name}"] = joined(outputs[layer]).abs().max()
    return {tag: value.item() for tag, value in expected.items()}


def test_it_equals_a_plain_loop():
    model, plain, batches = seeded(Awkward, sparse=True), seeded(Awkward), plain_batches(1)
    for at, line in zip((0, 3), logged(model, Layers(model), accumulate=3), strict=True):
        _, inputs, labels = zip(*batches[at : at + 3], strict=True)
        expected = plain_step(plain, torch.cat(inputs), torch.cat(labels))
        assert list(of_layers(line)) == list(expected)
        assert of_layers(line) == pytest.approx(expected, rel=1e-4)


def test_a_second_pass_and_another_optimizers_gradients_are_left_out():
    model = seeded(Awkward)
    expected = plain_step(copy.deepcopy(model), *plain_batches(1)[0][1:])
    line = of_layers(logged(model, Layers(model, "head.*"), update=SAM(rho=0.5), max_steps=1)[0])
    assert {tag.partition("/")[2] for tag in line} == {"head"}
    assert line["activation/head"] == pytest.approx(expected["activation/head"])

    model = seeded(Pair)
    critic = torch.optim.SGD(model.critic.parameters(), lr=0.1)
    both, alone = logged(
        model, Layers(model), Adversarial(), critic, update=Alternating({"main": 2}), max_steps=2
    )
    norms = [of_layers(both)[f"gradient/critic.{at}"] for at in (0, 1)]
    assert torch.tensor(norms).norm().item() == pytest.approx(both["train/critic/grad_norm"])
    assert "gradient/generator.0" in of_layers(both).keys() - of_layers(alone).keys()


class Scaling(Policy):
    """Behind autograd's back."""

    def __init__(self, model, by):
        self.model, self.by = model, by

    def gradients_ready(self, event):
        self.model.head.weight.grad.data.mul_(self.by)


@pytest.mark.parametrize("settings", [{"accumulate": 3}, {"precision": "fp16"}], ids=str)
def test_reading_gradients_changes_no_bit_and_a_change_is_applied(settings):
    alone, read, changed, hooked = (seeded(Awkward) for _ in range(4))
    hooked.head.weight.register_hook(lambda grad: grad / 4)
    policies = {alone: Policy(), read: Scaling(read, 1), changed: Scaling(changed, 0.25), hooked: Policy()}
    norms = [[line["train/grad_norm"] for line in logged(*pair, **settings)] for pair in policies.items()]
    assert norms[0] == norms[1] and comparable(read.state_dict()) == comparable(alone.state_dict())
    torch.testing.assert_close(changed.state_dict(), hooked.state_dict(), atol=1e-4, rtol=0)


def assert_same_but_for_layers(one, other):
    def rest(run):
        logs = [{tag: line[tag] for tag in line if not tag.startswith("layers/")} for line in lines(run)]
        return comparable([logs, state(run)["shared"]["model"]])

    assert rest(one) == rest(other)


def test_our_kernels_stay_in_use():
    short = (*LANGUAGE, "trainer.max_steps=3", "trainer.test=false")
    train(*short, "run_dir=without")
    train(*short, "+policy=layers", "run_dir=with")
    assert_same_but_for_layers("without", "with")
    assert {"peak/embedding", "gradient/head"} <= of_layers(lines("with")[0]).keys()


@pytest.mark.processes
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_log_what_one_does(parallel):
    # The last batch has one sample, so the second process gets a filler.
    common = (
        *PLAIN,
        "data.train.size=81",
        "trainer.accumulate=2",
        "trainer.max_epochs=1",
        "trainer.clip_norm=0.1",
    )
    shared = (*common, *["parallel=fsdp"] * (parallel == "fsdp"))
    train(*common, "+policy=layers", "run_dir=one")
    two_processes(*shared, "+policy=layers", "run_dir=two")
    two_processes(*shared, "run_dir=without")
    assert_same_but_for_layers("without", "two")
    for one, two in zip(lines("one", "step"), lines("two", "step"), strict=True):
        assert len(of_layers(two)) == 15 and of_layers(two) == pytest.approx(of_layers(one), rel=1e-3)


# Sample 600 comes at step 38, which is not logged but for its alarm.
SPIKED = (
    *(*POINTS, "data.train.size=640", "data.shuffle=false", "+data.train.poison=600"),
    *("trainer.max_epochs=1", "trainer.log_every=10", "+policy=layers"),
)


def test_an_incident_names_its_layer_after_a_resume():
    train(*SPIKED, "until=35", "run_dir=run")
    result = train("resume=run")
    assert "It began in the layer hidden.0." in result.out + result.err
    for file in "incidents.jsonl", "incidents/step_000000038/incident.json":
        assert json.loads(Path("run", file).read_text())["layer"] == "hidden.0"
    (line,) = (of_layers(line) for line in lines("run") if line["step"] == 38)
    assert {tag.partition("/")[0] for tag in line} == {"gradient", "activation", "peak"}


def test_the_report_names_the_layer_of_a_diverged_step_in_hindsight(monkeypatch):
    with monkeypatch.context() as patch:  # as if the layers had been logged only later
        patch.setattr("steadytrain.recorder.recorder.layer_of_spike", lambda curves, step: None)
        train(*SPIKED, "+data.train.poison_by=nan", "run_dir=run", expect=3)
    assert "layer" not in json.loads(Path("run/incidents.jsonl").read_text())
    assert "The spike at step 38 began in the layer hidden.0." in command("report", "run").out

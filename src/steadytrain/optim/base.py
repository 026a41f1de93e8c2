"""A base class for optimizers that start quickly."""

import inspect

from torch.optim import Optimizer


class EagerOptimizer(Optimizer):
    """torch hides these methods from its compiler, and imports it to do so: as slow as importing torch."""

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

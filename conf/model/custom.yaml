# Any nn.Module: give its class here, and its arguments beside it.
_target_: null

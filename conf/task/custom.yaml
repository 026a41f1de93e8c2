# Any steadytrain.contracts.Task: give its class here, and its arguments beside it.
_target_: null

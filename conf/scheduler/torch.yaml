# Any class of torch.optim.lr_scheduler.
_target_: steadytrain.optim.TorchScheduler
interval: null  # step, epoch, metric; default: what torch's documentation gives for the class
build:
  _target_: null
  _partial_: true

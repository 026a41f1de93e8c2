# Any class of torch.optim.lr_scheduler.
_target_: steadytrain.optim.TorchScheduler
interval: epoch  # step, epoch, metric
build:
  _target_: null
  _partial_: true

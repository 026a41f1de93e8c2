# @package _global_
# TensorBoard is always written; the other files here add a tracker beside it.
logger: {}

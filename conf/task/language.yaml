_target_: steadytrain.tasks.Language

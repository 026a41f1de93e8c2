_target_: steadytrain.models.MLP
input_size: null   # by default, read off the data
output_size: null
hidden_size: 64
layers: 2
dropout: 0.0

# A pretrained model, by transformers. Needs the `hf` extra; see docs/pretrained.md.
_target_: steadytrain.huggingface.pretrained_model
name: null      # on the Hub, or a folder
revision: null  # default: the latest. The run records its commit.
lora: null      # arguments of peft's LoraConfig, such as {r: 8}
head: null      # an Auto class, such as AutoModelForMaskedLM; default: the one that fits the data
config: null    # changes to the model's own config, such as {dropout: 0.2}
dtype: float32
gradient_checkpointing: false

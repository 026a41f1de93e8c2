"""The models that conf/model/ names. Each is a plain `nn.Module`."""

from steadytrain.models.awd_lstm import AWDLSTM
from steadytrain.models.cnn import CNN
from steadytrain.models.language_model import Features, LanguageModel
from steadytrain.models.lstm import LSTM
from steadytrain.models.mlp import MLP
from steadytrain.models.seq2seq import Seq2Seq
from steadytrain.models.tabular import Tabular
from steadytrain.models.transformer import Transformer

__all__ = ["AWDLSTM", "CNN", "LSTM", "MLP", "Features", "LanguageModel", "Seq2Seq", "Tabular", "Transformer"]

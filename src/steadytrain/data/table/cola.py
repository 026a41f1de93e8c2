"""The Corpus of Linguistic Acceptability: Warstadt, Singh and Bowman, 2019."""

from dataclasses import dataclass
from pathlib import Path

from steadytrain.data.download import download
from steadytrain.data.table.table import Table

_CHECKSUMS = {
    "in_domain_train.tsv": "f320a10f92d3bce6b29152fde322a362eac39238e50d8de0c8815457fdf4fc12",
    "in_domain_dev.tsv": "77176f6a03faa5a1c4f23c69971fc1bff565931112fb65af47b2d6e24b7f42f7",
    "out_of_domain_dev.tsv": "201b9c57b2a20f1282242eec0ed8995729e3be19c29a46c047b3727338836c05",
}


@dataclass(kw_only=True)
class CoLA(Table):
    """Downloads CoLA. Its two `dev` files together are GLUE's validation set; its test labels are not public."""

    url: str = (
        "https://raw.githubusercontent.com/nyu-mll/CoLA-baselines/"
        "dd095d3646ed05a315280aaa8ed4ec84ba435b3e/acceptability_corpus/cola_public/raw"
    )

    def _locate(self) -> str:
        return self.path or str(download("cola", self.url, _CHECKSUMS))

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        self.path = self._locate()
        super().prepare(vocabulary_from)

"""The language reference that ships with Python: real text that needs no download."""

import hashlib
import re
from dataclasses import dataclass
from functools import partial

from steadytrain.contracts.settings import Count
from steadytrain.data.text.running_text import RunningText
from steadytrain.data.text.token_files import Source

_BLOCK = 8  # paragraphs that stay together in one split


@dataclass(kw_only=True)
class Pydoc(RunningText):
    """The topics of `help()`, split by blocks of paragraphs."""

    paragraphs: Count | None = None  # a limit on how many are used

    def _fingerprints(self) -> dict[str, str]:
        from pydoc_data.topics import topics

        spaced = (
            re.findall(r"\w+|[^\w\s]", paragraph.lower()) if self.level == "word" else paragraph.split()
            for name in sorted(topics)
            # Rules under headings and around tables are not language.
            for paragraph in re.split(r"\n\s*\n", re.sub(r"[-=*~+|^]{4,}", "", topics[name]))
        )
        # Topics repeat whole sections, which would put training text into the held-out splits.
        distinct = list(dict.fromkeys(" ".join(words) + "\n" for words in spaced if words))
        self._texts = {"train": "", "valid": "", "test": ""}
        for index, paragraph in enumerate(distinct[: self.paragraphs]):
            self._texts[{4: "valid", 9: "test"}.get(index // _BLOCK % 10, "train")] += paragraph
        return {split: hashlib.sha256(text.encode()).hexdigest() for split, text in self._texts.items()}

    def _sources(self) -> dict[str, Source]:
        return {split: partial(list, [text]) for split, text in self._texts.items()}

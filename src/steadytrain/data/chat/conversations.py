"""`data=chat`: conversations from the user's files, tokenised once by the model's template, and cut by their prompts."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.contracts import BatchStream, Data, Shard
from steadytrain.contracts.settings import Count, Fraction
from steadytrain.data.cache import cached
from steadytrain.data.chat.files import find_files
from steadytrain.data.chat.forms import Conversation, Misfit, naming, read_conversations
from steadytrain.data.chat.rows import TOO_LONG, RowMaker, Tally, TrainOn
from steadytrain.data.chat.template import ChatTemplate, set_template
from steadytrain.data.chat.tokenised import GROUP, PROMPTS, WHOLE, ChatStream, Entry, Tokenised
from steadytrain.data.cut import Rows, Source
from steadytrain.data.locating import existing, file_checksums
from steadytrain.data.row_keys import keys_of
from steadytrain.data.splitting import Splitting, times_of_texts
from steadytrain.data.streams import HELD_OUT_SEED, Order, further_splits
from steadytrain.errors import UsageError, suggest
from steadytrain.files.io import read_json, sync, write_json, writing

log = logging.getLogger(__name__)

_USUAL_LENGTH, _USUAL_FRACTION = 2048, 0.1
_HARMLESS_OVERLAP = 0.1
# A held-out split up to this size is copied into the run, to be scored without the source.
_KEPT_TOKENS = 2**24
_SHOWN_CHARACTERS = 400  # of each stretch of the log's example


@dataclass(kw_only=True)
class Conversations(Splitting, Data):
    """Conversations in JSON, JSON Lines or Parquet. conf/data/chat.yaml and docs/chat.md explain the settings."""

    path: str | None = None
    files: Mapping[str, Any] | None = None
    valid_sets: Mapping[str, str | None] | None = None
    train_on: TrainOn = "answers"
    max_length: Count | None = None
    max_left_out: Fraction = 0.1
    chat_template: str | None = None
    system: str | None = None
    batch_size: Count = 8
    eval_batch_size: Count | None = None

    pretrained: Any = None  # src/train.py passes it for model=hf, which brings its tokenizer

    domain = "chat"
    plain_samples_are = "conversations"
    reads_subfolders = False

    @cached_property
    def template(self) -> ChatTemplate:
        """The model's tokenizer and template. A run's own copy of them has the settings in it already."""
        if not self.pretrained:
            raise UsageError("data=chat needs model=hf, which brings the tokenizer and the chat template.")
        if not self.pretrained.is_saved:
            set_template(self.pretrained.tokenizer, self.chat_template, self.system)
        with naming("A first turn" if self.system is None else "The system turn of data.system"):
            return ChatTemplate(self.pretrained.tokenizer, self.pretrained.stop_tokens())

    def facts(self) -> dict[str, Any]:
        return {
            "auto_class": "AutoModelForCausalLM",
            "template": self.template,
            "stop_tokens": self.template.stops,
            "findings": self.pretrained.facts.setdefault("findings", {}),
        }

    # Reading

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        files = find_files(self.path, self.files)
        for split, path in further_splits(self.valid_sets).items():
            files[split] = [existing(path, "", f"data.valid_sets.{split.removeprefix('valid_')}")]
        self._checksums = {
            split: "+".join(file_checksums({str(path): path for path in paths}).values())
            for split, paths in files.items()
        }
        template = self.template
        length = self.pretrained.fitting_length(self.max_length, "data.max_length", _USUAL_LENGTH)
        tokenizer = self.pretrained.tokenizer_checksum(), template.tokenizer.chat_template, template.stops
        names = [path.name for paths in files.values() for path in paths]
        key = [self.domain, self._checksums, names, tokenizer, self.train_on, length, self.group, self.time]

        def build(folder: Path) -> None:
            for split, paths in files.items():
                self._tokenise(paths, RowMaker(template, self.train_on, length), folder, split)

        folder = cached(key, build)
        if self.chat_template not in (None, "plain"):
            own = existing(self.chat_template, "", "data.chat_template")
            self._checksums |= file_checksums({"data.chat_template, for the conversations": own})
        notes = {split: read_json(folder / f"{split}.json") for split in files}
        tallies = {split: Tally(**notes[split]["tally"]) for split in files}
        for split, paths in files.items():
            unread = ", ".join(notes[split]["unread"])
            log.info(
                "Data: %s has %s answers, in %s.%s",
                split,
                f"{tallies[split].answers:,}",
                ", ".join(path.name for path in paths),
                unread and f" Fields that the model does not see: {unread}.",
            )
        self._check_left_out(tallies, length)
        self._sources = {split: Tokenised.read(folder, split) for split in files}
        self.facts()["findings"]["highest_id"] = max(
            int(source.tokens["id"].max(initial=0)) for source in self._sources.values()
        )
        self._divide(folder)
        self._show_example()

    def _tokenise(self, paths: list[Path], maker: RowMaker, folder: Path, split: str) -> None:
        unread: dict[str, None] = {}
        times: list[tuple[str, str]] = []

        def entries(path: Path) -> Iterator[Entry]:
            for place, conversation, others in read_conversations(path):
                with naming(f"{path}, {place}"):
                    if not conversation.answers:
                        rest = f" Its other fields are {', '.join(others)}." * bool(others)
                        raise Misfit(
                            f"The record has no answer. That is a `completion`, an `output`, or an assistant's turn after a prompt.{rest}"
                        )
                    rows = maker.rows_of(conversation, place := f"{path.name}, {place}")
                    group = self._field(others, "group") if split == "train" else None
                    if self.time and split == "train":
                        times.append((place, self._field(others, "time") or ""))
                unread.update(dict.fromkeys(others))
                yield Entry(place, rows, self._keys_of(conversation, group))

        Tokenised.write((entry for path in paths for entry in entries(path)), folder, split)
        if not maker.tally.answers:
            raise UsageError(f"{paths[0]} has no records.")
        if times:
            np.save(
                folder / "times.npy", times_of_texts([time for _, time in times], lambda at: times[at][0])
            )
        write_json(folder / f"{split}.json", {"tally": asdict(maker.tally), "unread": list(unread)[:20]})

    def _field(self, others: dict[str, Any], setting: str) -> str | None:
        """Returns the value of the field that `data.group` or `data.time` names, or None if it names none."""
        if not (name := getattr(self, setting)):
            return None
        if name.lower() not in others:
            raise Misfit(f"The record has no field '{name}' for data.{setting}. {suggest(name, others)}")
        return str(others[name.lower()])

    def _keys_of(self, conversation: Conversation, group: str | None) -> list[int]:
        """Returns `Entry.keys`. Prompts that differ only in letter case or spacing are the same."""
        asked = conversation.texts_of("user") or conversation.texts_of("system") or [""]
        prompts = [" ".join(text.casefold().split()) for text in asked]
        whole = [(message["role"], message["content"]) for message in conversation.messages]
        shared = prompts if self.group is False else prompts[0] if group is None else group
        return keys_of([whole, shared, [conversation.texts_of("system"), prompts]]).tolist()

    def _check_left_out(self, tallies: dict[str, Tally], length: int) -> None:
        """Logs which answers each split leaves out, and refuses if they are many. The advice holds for all splits."""
        told = [tally.describe(split, length) for split, tally in tallies.items() if tally.left_out]
        share, longest = (
            max(getattr(tally, name) for tally in tallies.values()) for name in ("share", "longest")
        )
        if share <= self.max_left_out:
            for line in told:
                log.warning("Data: %s", line)
            return
        if any(TOO_LONG in tally.left_out for tally in tallies.values()):
            most = self.pretrained.fitting_length(None, "", longest)
            told.append(
                f"With data.max_length={most} all would fit."
                if most == longest
                else f"The longest needs {longest:,} tokens, and the model reads at most data.max_length={most}."
            )
        if share <= 0.99:
            told.append(f"To go on without them, add data.max_left_out={np.ceil(100 * share) / 100}")
        raise UsageError("Too much would be lost. " + "\n".join(told))

    # Holding out

    def _divide(self, folder: Path) -> None:
        """Chooses each split's conversations. Those that are left out take part in the cut, so that they move no other."""
        train = self._sources["train"]
        times = np.load(folder / "times.npy") if self.time else None
        rows = Rows(train.keys[:, WHOLE], groups=train.keys[:, GROUP], times=times)
        has_valid = "valid" in self._sources
        is_cut = not has_valid and self.valid_fraction != 0
        if is_cut and len(rows.units[0]) == 1 < len(train) and self.group is None:
            raise UsageError(
                "All conversations open with the same prompt, and those that share one stay together, so none can be "
                "held out. If that prompt is only a greeting, add data.group=false"
            )
        cut = self._cut(Source(len(train), _no_classes, lambda: rows), has_valid, _USUAL_FRACTION)
        for split in sorted(self._sources.keys() - {"train"}):
            self._check_overlap(split, train.keys[cut.get("train", slice(None)), PROMPTS])
        self._sources |= dict.fromkeys(cut, train)
        self._indices = {}
        for split, source in self._sources.items():
            chosen = cut.get(split, np.arange(len(source)))
            self._indices[split] = chosen[source.lengths[chosen] > 0]
            if not len(self._indices[split]):
                raise UsageError(f"Too little data: every answer of the {split} split is left out.")
        self.splits = list(self._sources)

    def _check_overlap(self, split: str, trained: np.ndarray) -> None:
        held_out = self._sources[split].keys[:, PROMPTS]
        share = np.isin(held_out, trained).mean()
        told = f"{share:.1%} of the conversations of {split} have the very prompts of one in train"
        is_meant = np.array_equal(held_out, trained)  # as in a test of overfitting
        if share > _HARMLESS_OVERLAP and not is_meant and self.is_new_run and not self.allow_overlap:
            raise UsageError(
                f"{told}, so its scores would be too good.\n"
                "Take them out of one file. To score them all the same, add data.allow_overlap=true"
            )
        if share:
            log.warning("Data: %s.", told)

    def _show_example(self) -> None:
        """Logs the first training conversation, with the tokens that count in brackets."""
        entry, decode = self._sources["train"][self._indices["train"][0]], self.template.tokenizer.decode
        row, shown, length = entry.rows[-1], "", 0
        for counts, run in groupby(row["counts"].tolist()):
            before, length = decode(row["id"][:length].tolist()), length + len(list(run))
            text = decode(row["id"][:length].tolist())[len(before) :]
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
            shown += f"⟦{text}⟧" if counts else text
        log.info("Data: this is %s. The tokens in ⟦ ⟧ count.\n%s", entry.place, shown)

    # What the run asks

    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        source, indices = self._sources[split], self._indices[split]
        if split == "train":
            size, order = self.batch_size, self._training_order(len(source), indices, _no_classes, None, seed)
        else:
            size, order = self.eval_batch_size or self.batch_size, Order(len(source), indices, HELD_OUT_SEED)
        return ChatStream(source, order, size, self.template.stops[0], shard)

    def plain_samples(self, split: str) -> Iterable[tuple[str, Any]]:
        entries = map(self._sources[split].__getitem__, self._indices[split])
        return ((entry.place, int(entry.keys[PROMPTS])) for entry in entries)

    def checksums(self) -> dict[str, str]:
        return self._checksums

    def save(self, folder: Path) -> None:
        super().save(folder)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for split, source in self._sources.items():
                if split != "train" and source.lengths[self._indices[split]].sum() <= _KEPT_TOKENS:
                    Tokenised.write(source.only(self._indices[split]), folder, split)
            for path in folder.iterdir():
                sync(path)
        counted = self._sources["valid"].counted(self._indices["valid"]) if "valid" in self.splits else None
        write_json(
            folder / "chat.json", {"checksums": self._checksums, "splits": self.splits, "counted": counted}
        )

    def restore(self, folder: Path) -> None:
        saved = read_json(folder / "chat.json")
        self._checksums, self.splits = saved["checksums"], saved["splits"]
        kept = [split for split in self.splits if (folder / f"{split}.npz").exists()]
        self._sources = {split: Tokenised.read(folder, split) for split in kept}
        self._indices = {split: np.flatnonzero(source.lengths) for split, source in self._sources.items()}

    def is_restored(self, split: str) -> bool:
        return split in self._sources


def _no_classes() -> None:
    """Tells `Splitting` that conversations have no classes to balance."""

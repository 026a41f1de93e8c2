"""Turns a conversation into rows of tokens, each marked as counted or not, and tallies the answers that it leaves out."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from steadytrain.data.chat.forms import Conversation
from steadytrain.data.chat.template import Answer, ChatTemplate

TOKEN = np.dtype([("id", "<i4"), ("counts", "?"), ("opens_answer", "?")])
TOO_LONG, EMPTY, ENDS_EARLY = "end after data.max_length={}", "are empty", "hold an end token in their text"

TrainOn = Literal["answers", "last_answer", "all"]

# A text of so many characters for each allowed token is worth measuring before a longer one is rendered.
_SUSPECT_CHARACTERS = 16


@dataclass
class Tally:
    """How many answers a split has, and which of them are left out."""

    answers: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # by reason
    first_places: dict[str, str] = field(default_factory=dict)  # by reason
    longest: int = 0  # the tokens that the longest answer needs, with its prompt

    def leave_out(self, reason: str, place: str) -> None:
        """Counts an answer of the record at that place as left out."""
        self.left_out[reason] = self.left_out.get(reason, 0) + 1
        self.first_places.setdefault(reason, place)

    @property
    def share(self) -> float:
        """The share of the answers that are left out."""
        return sum(self.left_out.values()) / self.answers

    def describe(self, split: str, max_length: int) -> str:
        """Returns a sentence that says how many are left out, why, and where the first of each kind is."""
        reasons = "; ".join(
            f"{count:,} {reason.format(max_length)}, the first in {self.first_places[reason]}"
            for reason, count in self.left_out.items()
        )
        return f"{sum(self.left_out.values()):,} of the {self.answers:,} answers of {split} ({self.share:.1%}) are left out: {reasons}."


@dataclass
class RowMaker:
    """Makes the rows of a split's conversations.

    A conversation is one row, unless its template rewrites earlier turns. Then an answer that the later prompts no
    longer hold gets a row of its own. A row is only ever cut after a whole answer.
    """

    template: ChatTemplate
    train_on: TrainOn
    max_length: int
    tally: Tally = field(default_factory=Tally)

    def rows_of(self, conversation: Conversation, place: str) -> list[np.ndarray]:
        """Returns the conversation's rows, which are none if all its answers are left out."""
        chains: list[list[Answer]] = []  # in each, an answer's text begins with that of the one before
        for answer in self._answers(conversation, place):
            if chains and answer.text.startswith(chains[-1][-1].text):
                chains[-1].append(answer)
            else:
                chains.append([answer])
        rows = [row for chain in chains if len(row := self._row(chain, place))]
        if self.train_on == "all" and rows:
            rows = rows[-1:]  # or the turns that the rows share would count several times
            rows[0]["counts"][1:] = True
        return rows

    def _answers(self, conversation: Conversation, place: str) -> list[Answer]:
        wanted = conversation.answers[-1:] if self.train_on == "last_answer" else conversation.answers
        conversation = Conversation(conversation.messages, conversation.tools, wanted)
        self.tally.answers += len(wanted)
        answers: list[Answer] = []
        is_full = False
        for at in wanted:
            message = conversation.messages[at]
            if not (message["content"].strip() or "tool_calls" in message):
                self.tally.leave_out(EMPTY, place)
            elif self.template.ends_early(message):
                self.tally.leave_out(ENDS_EARLY, place)
            elif is_full and at != wanted[-1]:  # The last one tells what length they would all need.
                self.tally.leave_out(TOO_LONG, place)
            else:
                answers.append(answer := self.template.answer(conversation, at))
                if answer.start > _SUSPECT_CHARACTERS * self.max_length:
                    is_full = len(self.template.encode(answer.text[: answer.start])) > self.max_length
        if self.train_on == "all" and conversation.messages[-1]["role"] != "assistant":
            self.tally.answers += 1
            answers.append(Answer(self.template.whole(conversation), 0))
        return answers

    def _row(self, chain: list[Answer], place: str) -> np.ndarray:
        ids, ends = self.template.encode_with_ends(chain[-1].text)
        row, length = np.zeros(len(ids), TOKEN), 0
        row["id"] = ids
        for answer in chain:
            first, stop = bisect_right(ends, answer.start), bisect_right(ends, len(answer.text))
            self.tally.longest = max(self.tally.longest, stop)
            if stop > self.max_length:
                self.tally.leave_out(TOO_LONG, place)
            else:
                row["counts"][max(1, first) : stop], length = True, stop
                row["opens_answer"][first] = True
        return row[:length]

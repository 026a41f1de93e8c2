"""`steadytrain generate`."""

import io
import logging
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from steadytrain.app.weights import choose_checkpoint
from steadytrain.data.text.reading import decode, lines, read_text
from steadytrain.errors import UsageError
from steadytrain.tasks import Language, Translation
from steadytrain.tasks.sampling import sample
from steadytrain.tools.saved_run import SavedRun

log = logging.getLogger(__name__)

_SAMPLING = ("length", "temperature", "top_k", "top_p", "seed")
_SEARCHING = ("beam", "length_penalty")


def main(options: Namespace) -> None:
    run = SavedRun(options.run, options.device, options.threads, options.trust)
    if not isinstance(run.task, Language | Translation):
        raise UsageError(f"generate needs a language or translation run, not {type(run.task).__name__}.")
    translating = isinstance(run.task, Translation)
    if needless := _given(options, _SAMPLING if translating else _SEARCHING):
        raise UsageError(
            f"--{min(needless).replace('_', '-')} does not apply to a {type(run.task).__name__.lower()} run."
        )
    run.load(choose_checkpoint(run.folder, options.checkpoint), options.weights)
    with run.rounding():
        if isinstance(run.task, Translation):
            vars(run.task).update(_given(options, _SEARCHING))
            for line in run.task.translate(run.model, list(lines([_read(options)]))):
                print(line)
        else:
            prompt = "" if options.prompt is None and options.input is None else _read(options)
            prompt = prompt if (options.prompt or "").endswith("\n") else prompt.removesuffix("\n")
            print(_continue(run, prompt, options))


def _given(options: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _read(options: Namespace) -> str:
    if options.prompt is not None:
        return "".join(decode(io.BytesIO(os.fsencode(options.prompt)), "--prompt"))
    if options.input not in (None, "-"):
        return "".join(read_text(Path(options.input), options.encoding, encoding_key="--encoding"))
    piped = io.BytesIO(sys.stdin.buffer.read())
    return "".join(decode(piped, "Standard input", options.encoding, encoding_key="--encoding"))


def _continue(run: SavedRun, prompt: str, options: Namespace) -> str:
    tokenizer = run.task.tokenizer
    tokens, lacking = tokenizer.encode(prompt)
    if lacking:
        log.warning("%d tokens of the prompt are not in the vocabulary.", lacking)
    settings = {"length": 200, "seed": 0, "window": run.config["data"].get("window", 256)} | _given(
        options, _SAMPLING
    )
    following = sample(run.model, tokens or [tokenizer.eos], **settings)
    # The prompt as it was typed, even where the vocabulary lacks a word of it.
    return prompt + tokenizer.decode(tokens + following)[len(tokenizer.decode(tokens)) :]

"""`steadytrain generate`: continues a prompt, translates lines or answers prompts, with a trained run."""

import io
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from steadytrain.cli.options import add_checkpoint, add_device, add_run, at_least_one, non_negative, ranged
from steadytrain.data.text.reading import decode, lines, read_text
from steadytrain.errors import UsageError, import_optional
from steadytrain.launch.saved_run import SavedRun, checkpoint_at
from steadytrain.tasks import Chat, Language, Translation
from steadytrain.tasks.sampling import sample

log = logging.getLogger(__name__)

_SAMPLING = ("length", "temperature", "top_k", "top_p", "seed")
_SEARCHING = ("beam", "length_penalty")
_OPTIONS = {Language: _SAMPLING, Translation: _SEARCHING, Chat: (*_SAMPLING, "batch_size")}
_PROMPTS_AT_ONCE = 16


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_run(parser)
    add_checkpoint(parser)
    add_device(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="the text to continue or to answer, or one sentence to translate")
    source.add_argument(
        "--input",
        metavar="FILE",
        help="a prompt to continue, or lines to translate or to answer; - for standard input",
    )
    parser.add_argument("--encoding", default="utf-8", help="of the input")
    parser.add_argument(
        "--length", type=at_least_one, help="the most tokens to write; default: 200, or 256 for an answer"
    )
    parser.add_argument(
        "--temperature", type=non_negative, help="0 is greedy; default: 1, or 0 for an answer"
    )
    parser.add_argument("--top-k", type=at_least_one)
    parser.add_argument("--top-p", type=ranged(float, lambda value: 0 < value <= 1, "above 0 and at most 1"))
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument(
        "--batch-size", type=at_least_one, help=f"prompts to answer at once; default: {_PROMPTS_AT_ONCE}"
    )
    parser.add_argument("--beam", type=at_least_one, help="default: the run's task.beam")
    parser.add_argument("--length-penalty", type=non_negative)


def main(options: Namespace) -> None:
    """Loads the run's checkpoint, and prints the continuation, the translations or the answers."""
    run = SavedRun(options.run, options.device, options.threads, options.trust, checkpoint=options.checkpoint)
    # Any task may have trained on conversations.
    task = Chat(run.facts["template"], {}) if run.data.domain == Chat.domain else run.task
    fitting = next((names for kind, names in _OPTIONS.items() if isinstance(task, kind)), None)
    if fitting is None:
        raise UsageError(
            f"generate needs a language, translation or chat run, not {type(run.task).__name__}."
        )
    if needless := _given(options, (*_OPTIONS[Chat], *_SEARCHING)).keys() - fitting:
        raise UsageError(
            f"--{min(needless).replace('_', '-')} does not apply to a {type(task).__name__.lower()} run."
        )
    run.load(checkpoint_at(run.folder, options.checkpoint, options.trust), options.weights)
    with run.rounding():
        if isinstance(run.task, Translation):
            vars(run.task).update(_given(options, _SEARCHING))
            for line in run.task.translate(run.model, list(lines([_read(options)]))):
                print(line)
        elif isinstance(task, Chat):
            _answer(task, run.model, options)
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


def _answer(task: Chat, model: Any, options: Namespace) -> None:
    """Prints the answer alone for --prompt, and for any other input a line of JSON for each prompt."""
    answering = import_optional("data.chat.answering", "generate on a chat run")
    if options.prompt is not None:
        prompts = [answering.prompt_of(options.prompt, "--prompt")]
    elif options.input is None:
        prompts = []
    elif (prompts := answering.prompts_in_records(Path(options.input))) is None:
        numbered = enumerate(lines([_read(options)]), 1)
        prompts = [
            answering.prompt_of(line, f"{options.input}, line {at}") for at, line in numbered if line.strip()
        ]
    settings = {"batch_size": _PROMPTS_AT_ONCE} | _given(options, _OPTIONS[Chat])
    for at, answer in enumerate(answering.answers(task, model, prompts, **settings)):
        print(answer if options.input is None else answering.as_json_line(prompts[at], answer), flush=True)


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

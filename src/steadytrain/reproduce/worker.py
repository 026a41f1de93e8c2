"""A process of its own for one stretch of a rerun. It reads its order from a file, and writes its answer there."""

import importlib
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, write_json
from steadytrain.runs import RunFolder, migrate
from steadytrain.runs.code import KeptCode, code_in_use, switch_to


def main(letter: Path) -> None:
    contents = read_json(letter)
    if contents["code"] is not None and not code_in_use():
        kept = KeptCode.read(RunFolder(contents["order"]["run"]), contents["code"])
        switch_to(kept)
        importlib.import_module(migrate.rerun_worker_among(kept.files)).main(letter)
        return
    # Only now, or the kept code would have to import it all again.
    from steadytrain.hardware.processes import connect, disconnect, end_with
    from steadytrain.launch.console import log_to_console
    from steadytrain.launch.script import load_script
    from steadytrain.reproduce.rerun import Order, rerun_stretch

    log_to_console(os.environ.get("RANK", "0") == "0")
    end_with(contents["sender"])
    processes = connect()
    try:
        result = rerun_stretch(Order(**contents["order"]), load_script().build, processes)
        answer: dict[str, Any] = {"result": asdict(result)}
    except UsageError as error:
        answer = {"error": str(error)}
    if processes.is_main:
        write_json(letter, answer)
    disconnect()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

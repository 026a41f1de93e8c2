"""docs/evidence.md, run as it stands."""

import json
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from helpers import ROOT, Process, command, doc_blocks, doc_commands, fingerprint, record


@pytest.mark.processes
def test_the_pages_commands_do_what_it_says():
    (source,) = (text for language, text in doc_blocks("evidence.md") if language == "python")
    Path("net.py").write_text(source)
    outputs, commands, statuses, parents, findings = {}, [], [], [], []
    for words, quoted in doc_commands("evidence.md"):
        if not words.startswith("steadytrain "):
            subprocess.run(words.split(), check=True)
            continue
        process = Process(*words.split()[1:])
        code, outputs[words] = process.wait(), process.output
        assert quoted in outputs[words], f"{words}\n{outputs[words]}"
        findings += [(words, code)] if code else []
        if " train " in words:
            statuses.append((record("outputs/a")["status"], record("outputs/a")["step"]))
        commands.append(words)
        parents.append(fingerprint(Path("outputs/a")))

    assert findings == [("steadytrain verify outputs/a", 4)]
    assert statuses == [("completed", 60)] * 3 + [("completed", 70)]
    touching = [
        words.split()[1]
        for words, (before, after) in zip(commands[1:], pairwise(parents), strict=True)
        if before != after
    ]
    assert touching == ["inspect", "evaluate", "train"]  # The second adds the scores of a step that had none.
    assert sorted(path.name for path in Path("outputs").iterdir()) == ["a", "b"]
    branch, parent = outputs["steadytrain runs outputs"].splitlines()[1:]
    assert (branch.split()[0], parent.split()[0]) == ("outputs/b", "outputs/a")
    assert "branch=outputs/a@25" in branch
    last = record("outputs/a")["resumes"][-1]
    edited, kept = (
        json.loads(outputs[f"steadytrain evaluate outputs/a{flag}"].splitlines()[-1])["val/loss"]
        for flag in ("", " --saved-code")
    )
    assert edited != kept == last["withdrawn"]["value"]
    assert last["code_changes"] == ["net.py"]
    assert Path("outputs/a/code/0/net.py").read_text() == source
    assert Path(f"outputs/a/code/{last['code']}/net.py").read_text() == Path("net.py").read_text()


def test_the_page_has_the_findings_that_check_has():
    page = (ROOT / "docs" / "evidence.md").read_text().partition("## Check")[2]
    named = re.findall(r"^\| `([\w-]+)` \|", page, re.M)
    assert named == re.split(r",\s", re.search(r"looks for: (.*?)\.", command("check", "-h").out, re.S)[1])

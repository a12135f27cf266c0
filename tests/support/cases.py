"""Many checks in one launch of a special process, each reported as a test of its own."""

import gc
import json
import os
import traceback

import pytest


def run_cases(cases, folder, *arguments):
    """In the launched process. `cases` maps names to functions, which get a new folder and `arguments`."""
    failures, rank = {}, os.environ.get("RANK", "0")
    for at, (name, case) in enumerate(cases.items()):
        gc.collect()
        gc.freeze()  # see `frozen_imports` in conftest.py
        (folder / str(at)).mkdir(exist_ok=True)
        try:
            case(folder / str(at), *arguments)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (folder / f"rank{rank}.json").write_text(json.dumps(failures))
        if failures[name] and "RANK" in os.environ:
            raise SystemExit(failures[name])  # the other ranks would wait for this one
    return failures


def assert_passed(name, folder, outcome):
    reports = [json.loads(path.read_text()) for path in folder.glob("rank*.json")]
    assert reports and all(name in report for report in reports), outcome.err[-6000:]
    for report in reports:
        assert report[name] is None, report[name]

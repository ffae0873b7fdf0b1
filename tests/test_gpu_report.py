import re
import runpy
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu_report.py"


def test_a_part_that_crashes_or_hangs_is_reported_and_the_rest_go_on(tmp_path, monkeypatch):
    script, output = runpy.run_path(str(SCRIPT)), tmp_path / "report.md"
    script["PARTS"].clear()
    script["PARTS"].update(
        crash=["-c", "import os; print('so far', flush=True); os._exit(3)"],
        hang=["-c", "import time; time.sleep(60)"],
        sound=["-c", "import os; print(os.getcwd())"],
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    monkeypatch.setattr(sys, "argv", ["report", "--seconds", "2", "--output", str(output)])
    with pytest.raises(SystemExit, match=r"Failed: crash, hang$"):
        script["main"]()
    report = output.read_text()
    assert "so far" in report and "## sound: passed" in report and "a timeout" in report
    assert str(SCRIPT.resolve().parents[1]) not in report
    with pytest.raises(SystemExit, match="exists"):
        script["main"]()


def test_report_uses_the_checkout_without_an_installation(tmp_path, monkeypatch):
    def get_version(name):
        if name == "camotta":
            raise metadata.PackageNotFoundError(name)
        return "1.0"

    monkeypatch.setattr(metadata, "version", get_version)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    script = runpy.run_path(str(SCRIPT))
    assert re.search(r"camotta \d+\.\d+", script["machine"]())
    # -S hides site-packages, and so any installed camotta.
    path = tmp_path / "locate.py"
    path.write_text("import importlib.util; print(importlib.util.find_spec('camotta').origin)")
    passed, output = script["run"](["-S", str(path)], 60)
    assert passed and str(SCRIPT.resolve().parents[1] / "camotta") in output

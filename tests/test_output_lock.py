"""An output directory serves one job at a time."""

import os
import subprocess
import sys
from unittest.mock import Mock

import paused_job
import pytest

from camotta.cli import main
from camotta.processes import Group
from camotta.resuming.lock import lock_output_directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("command", ["predict", "evaluate", "train"])
def test_second_process_is_rejected_until_first_is_killed(folder, tmp_path_factory, command):
    output_directory, reference_directory = map(tmp_path_factory.mktemp, ("out", "reference"))
    arguments = [sys.executable, paused_job.__file__, command, folder, output_directory]
    # When torch takes every core, no background thread writes while the job is paused.
    environment = os.environ | {"OMP_NUM_THREADS": str(os.cpu_count())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(arguments, env=environment, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "paused\n"
            files_before = read_files(output_directory)
            for second_command in paused_job.PROGRESS_PATTERNS:
                with pytest.raises(BlockingIOError, match=rf"{command} \(PID {process.pid} on"):
                    paused_job.run_command(second_command, folder, output_directory)
            assert read_files(output_directory) == files_before
        finally:
            process.kill()

    resumed = paused_job.run_command(command, folder, output_directory)

    assert resumed == pytest.approx(paused_job.run_command(command, folder, reference_directory))
    assert read_files(output_directory).keys() == read_files(reference_directory).keys()


def test_lock_applies_through_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with (
        lock_output_directory(tmp_path, "train", Group()),
        pytest.raises(BlockingIOError, match="in use by camotta train"),
    ):
        lock_output_directory(tmp_path / "link", "predict", Group()).__enter__()


def test_lock_leaves_nothing_after_failed_job(tmp_path):
    with pytest.raises(KeyError), lock_output_directory(tmp_path / "a/b", "train", Group()):
        raise KeyError
    assert not any(tmp_path.iterdir())


def test_other_ranks_raise_error_of_rank_0(tmp_path):
    group = Mock(leads=False, **{"broadcast.return_value": BlockingIOError("in use")})
    with pytest.raises(BlockingIOError, match="in use"):
        lock_output_directory(tmp_path, "train", group).__enter__()


def test_report_command_respects_lock(folder, tmp_path_factory, capsys):
    paused_job.run_command("evaluate", folder, output_directory := tmp_path_factory.mktemp("out"))
    with lock_output_directory(output_directory, "evaluate", Group()):
        assert main(["report", str(output_directory), "-o", str(output_directory)]) == 1
    assert "in use by camotta evaluate" in capsys.readouterr().err

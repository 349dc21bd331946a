import time

import psutil

from xrayfuse.app.job import Job
from xrayfuse.console import PROGRESS_LINE, PROGRESS_VARIABLE, show_progress


def test_progress_lines_require_environment_variable(monkeypatch, capsys):
    def capture_progress_lines():
        with show_progress("Decoding [a]", 5) as advance:
            advance(2)
            advance(3)
        return capsys.readouterr().err.splitlines()

    assert capture_progress_lines() == []
    monkeypatch.setenv(PROGRESS_VARIABLE, "1")
    steps = [PROGRESS_LINE.fullmatch(line).groups() for line in capture_progress_lines()]
    assert steps == [(done, "5", "Decoding [a]") for done in "025"]


def test_failed_job_reports_cli_error(tmp_path):
    job = Job(tmp_path / "log")
    job.start(["trian"], tmp_path)
    while (status := job.get_status()).state == "running":
        time.sleep(0.05)
    assert status.state == "failed"
    assert status.error == "unknown command 'trian'. Did you mean 'train'?"


def test_successful_job_is_finished(tmp_path):
    job = Job(tmp_path / "log")
    job.start(["--version"], tmp_path)
    while job.is_running:
        time.sleep(0.01)
    assert job.get_status().state == "finished"


def test_job_is_replaced_only_for_different_inputs_key(tmp_path):
    job, existing_children = Job(tmp_path / "log"), set(psutil.Process().children())
    arguments = ["demo", "--out", str(tmp_path / "run")]
    try:
        job.start(arguments, tmp_path / "first", "a")
        job.start(arguments, tmp_path / "second", "a")
        assert (job.output_path.name, job.get_status_for("b").state) == ("first", "idle")
        job.start(arguments, tmp_path / "third", "b")
        assert (job.output_path.name, job.get_status_for("b").state) == ("third", "running")
    finally:
        job.cancel()
    assert job.get_status().state == "cancelled"
    assert set(psutil.Process().children()) <= existing_children

import time
from threading import Event

from xrayfuse.app.background import BackgroundTask, TaskResult
from xrayfuse.errors import XrayfuseError


def wait_for_result(task, *inputs):
    while (result := task(*inputs)).is_pending:
        time.sleep(0.01)
    return result


def test_stale_result_is_discarded():
    release_events = {"old": Event(), "new": Event()}
    task = BackgroundTask(lambda name: release_events[name].wait() and name)
    assert task("old").is_pending
    assert task("new").is_pending
    release_events["old"].set()
    assert task("new").is_pending
    release_events["new"].set()
    assert wait_for_result(task, "new") == TaskResult("new")


def test_error_is_cached_until_inputs_change():
    calls = []

    def function(name):
        calls.append(name)
        if name == "bad":
            raise XrayfuseError("invalid")
        return name

    task = BackgroundTask(function)
    assert wait_for_result(task, "bad") == task("bad") == TaskResult(error="invalid")
    assert wait_for_result(task, "good") == TaskResult("good")
    assert calls == ["bad", "good"]

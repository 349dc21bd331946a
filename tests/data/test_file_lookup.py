import sys

from xrayfuse.io.files import FileFinder


def count_lookup_calls(root, file_count):
    """Count the function calls for CheXpert's layout, where every file has the same name."""
    names = [f"train/patient{index:05}/study1/view1_frontal.jpg" for index in range(file_count)]
    for name in names:
        (root / name).parent.mkdir(parents=True)
        (root / name).touch()
    finder, events = FileFinder(root), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        candidates = [finder.find_candidates(f"CheXpert-v1.0/{name}") for name in names]
    finally:
        sys.setprofile(None)
    assert candidates == [[str(root / name)] for name in names]
    return len(events)


def test_lookup_takes_linear_time(tmp_path):
    assert count_lookup_calls(tmp_path / "b", 200) < 4.4 * count_lookup_calls(tmp_path / "a", 50)

from xrayfuse.app.train_screen import read_learning_curves


def test_curves_merge_resumed_logs_and_skip_incomplete_logs(tmp_path):
    header = "epoch,step,train_loss,val_loss\n"
    logs = {
        "fold-0/version_0": header + "0,4,,0.9\n0,4,1.0,\n",
        "fold-0/version_1": header + "1,9,,0.7\n1,9,0.6,\n2,14,,0.8\n",
        "fold-1/version_0": "",
    }
    assert read_learning_curves(tmp_path / "missing") == []
    for name, text in logs.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "metrics.csv").write_text(text)
    (loss,) = read_learning_curves(tmp_path)
    assert {line.name: line.points for line in loss.lines} == {
        "Training": [(1, 1.0), (2, 0.6)],
        "Validation": [(1, 0.9), (2, 0.7), (3, 0.8)],
    }

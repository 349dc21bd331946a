"""A caller's objects travel inside references, and nothing else keeps or finds them."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import matthews_corrcoef
from sklearn.pipeline import make_pipeline
from torch import nn

import xrayfuse
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.data.frames import InMemoryTable
from xrayfuse.io.arrays import to_image_paths
from xrayfuse.io.readers import read_scan
from xrayfuse.model.objects import convert_metrics, convert_parts
from xrayfuse.model.recipe import Recipe


@pytest.fixture(scope="module")
def array_frame(frame):
    return frame.assign(path=list(map(xrayfuse.read_image, frame["path"])))


def test_names_match_those_in_stored_runs():
    image = np.arange(36, dtype=np.uint8).reshape(6, 6)
    table = pd.DataFrame({"path": ["a.png", image], "age": [40, None]})
    assert to_image_paths(["a.png", image]) == ["a.png", "image-1-a122e3402d37"]
    assert InMemoryTable.from_frame(table) == "DataFrame-c354bf48"


def test_name_alone_does_not_find_the_image():
    (reference,) = to_image_paths([np.eye(9)])
    np.testing.assert_array_equal(read_scan(reference).values, np.eye(9))
    with pytest.raises(xrayfuse.XrayfuseError, match="no such file"):
        read_scan(str(reference))


def test_recipe_keeps_objects_in_every_position(frame):
    table, module = InMemoryTable.from_frame(frame), nn.Conv2d(1, 2, 3)
    pipeline = make_pipeline(LogisticRegression())
    parts = {
        "features": [{"name": "lbp", "select": pipeline}],
        "network": module,
        "head": {"name": "bagging", "base": pipeline},
    }
    settings = {"sources": [table, {"path": table, "name": "b"}], "test": table}
    settings |= {"metrics": convert_metrics(matthews_corrcoef)} | convert_parts(parts, {})
    recipe = Recipe.from_settings(Recipe.from_settings(settings).resolve_defaults().as_dict())
    assert recipe.network["name"].value is module
    assert recipe.head["base"]["name"].value is pipeline
    assert recipe.features[0]["select"][0]["name"].value is pipeline
    assert recipe.metrics[0].value is matthews_corrcoef
    assert recipe.sources[0].value is recipe.sources[1]["path"].value is recipe.test.value
    assert yaml.safe_load(recipe.to_yaml()) == recipe.as_dict()
    assert pickle.loads(pickle.dumps(recipe)).test.value.equals(table.value)


def test_equal_modules_in_one_call_get_distinct_names():
    shared = nn.Flatten()
    first, second, third = convert_parts([shared, nn.Flatten(), shared], {})
    assert first == third != second


def test_data_module_reads_arrays_after_construction(array_frame):
    images = XrayDataModule.from_path(array_frame, size=16).cohort.images
    assert images.load_resized([24])[24][:].shape == (60, 24, 24)


def test_arrays_work_as_test_set_and_in_evaluate(array_frame, lbp, tmp_path):
    head = {"name": "bagging", "members": 2, "base": make_pipeline(LogisticRegression())}
    train_frame, test_frame = array_frame[::2], array_frame[1::2]
    run = xrayfuse.train(train_frame, tmp_path / "run", features=lbp, test=test_frame, head=head)
    xrayfuse.evaluate(run.folder, test_frame, tmp_path / "scores")
    evaluated = xrayfuse.Run(tmp_path / "scores").predictions
    columns = [f"p_{name}" for name in run.model.classes]
    np.testing.assert_allclose(evaluated[columns], run.predictions[columns], atol=1e-4)


def test_arrays_work_in_explain_and_segment(run, array_frame, tmp_path):
    image = array_frame["path"].iloc[0]
    (name,) = to_image_paths([image])
    assert xrayfuse.explain(run, image, tmp_path / "a")["picture"].tolist() == [f"{name}.png"]
    assert xrayfuse.segment(image, tmp_path / "b")["path"].tolist() == [name]
    assert (tmp_path / "b" / f"{name}.png").is_file()


def test_predictions_do_not_keep_the_images_alive(run):
    image = np.eye(32)
    pointer, predictions = weakref.ref(image), run.predict(image)
    del image
    gc.collect()
    assert pointer() is None and predictions["path"][0].startswith("image-0-")

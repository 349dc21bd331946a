from xrayfuse.app.client_state import ClientState


def render_values(client, **values):
    changes = client.compute_updates(
        {name: {"value": value} for name, value in values.items()}, values
    )
    return {name: properties["value"] for name, properties in changes.items()}


def test_user_input_is_not_echoed():
    client = ClientState()
    assert render_values(client, name="run", folds=None) == {"name": "run", "folds": None}
    assert client.collect_edits({"name": "runs", "folds": None}, client.revision) == {
        "name": "runs"
    }
    assert render_values(client, name="runs", folds=None) == {}


def test_click_ignores_values_superseded_by_pending_response():
    client = ClientState()
    render_values(client, positive="COVID")
    seen_revision = client.revision
    render_values(client, positive="")
    assert client.collect_edits({"positive": "COVID"}, seen_revision) == {}


def test_edit_overwritten_by_late_response_is_restored():
    client = ClientState()
    render_values(client, median=5)
    seen_revision = client.revision
    render_values(client, median=None)
    assert client.collect_edits({"median": 3}, seen_revision, is_user_input=True) == {"median": 3}
    assert render_values(client, median=3) == {"median": 3}

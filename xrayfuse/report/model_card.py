"""The model card. It is shared with the model, so it holds no path or patient data."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xrayfuse import __version__
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.io.files import IMAGE_SUFFIX
from xrayfuse.model.model import Model
from xrayfuse.networks.encoders import ALEXNET, get_hub_prefix
from xrayfuse.registry import BUILT_IN
from xrayfuse.report.formatting import CARD_FILE, CARD_SIGNATURE
from xrayfuse.report.methods.model import describe_preprocessing
from xrayfuse.report.methods.parts import PART_TITLES
from xrayfuse.report.pages import get_environment
from xrayfuse.report.sections import make_section
from xrayfuse.report.sections.scores import Scores

# A smaller count of patients or images could identify a person.
MIN_CELL_SIZE = 11
# Besides markup, what GitHub would turn into a link, a mention, an emoji or a formula.
MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~#$@]|:(?=\S)|(?<=www)\.")
PATH_PATTERN = re.compile(r"^[/\\~]|\\|/.*/")
RANGE_PATTERN = re.compile(r"(-?[\d.e+-]+) to (-?[\d.e+-]+)")
SUPPLIED_NETWORK = "a supplied network"
SHIPPED_NETWORKS = {
    "framer": (
        "xrayfuse's framing network",
        "Any use. Credit its training data: ChestX-ray14 (NIH Clinical Center; Wang et al. 2017) "
        "and Kermany et al. 2018 (CC BY 4.0).",
    ),
    "lungs": (
        "xrayfuse's lung segmenter",
        "Non-commercial research only. Credit Cohen et al. 2020, and V7 Labs for the masks.",
    ),
}


def write_model_card(directory: Path, model: Model, metrics: Scores) -> None:
    """Write the card of a `model` that `train` or `calibrate` has scored with `metrics`."""
    section = make_section(_redact_metrics(metrics, model))
    tables = section.build_tables()
    titles = ["Before and after calibration", "After calibration", "", "At the operating point"]
    card = (
        get_environment()
        .overlay(autoescape=False, finalize=_escape_markdown, cache_size=0)
        .get_template("card.md")
        .render(
            model=model,
            section=section,
            inputs=list(dict.fromkeys(map(_name_block, model.blocks))),
            preprocessing=describe_preprocessing(
                model.preprocessor.options, model.preprocessor.trained_with_custom_masks
            ),
            training=summarize_training(metrics),
            calibration=_summarize_data(metrics) if "before" in metrics else None,
            tables=[
                *(table for table in tables if table.title in titles),
                *section.build_card_tables(),
                *section.build_subgroup_tables(),
            ],
            has_subgroups=bool(make_section(metrics).subgroups),
            licences=dict(_list_licences(model)),
            min_cell_size=MIN_CELL_SIZE,
            version=__version__,
        )
    )
    (directory / CARD_FILE).write_text(f"{card}\n\n{CARD_SIGNATURE}\n", "utf-8", errors="replace")


def summarize_training(metrics: Scores) -> dict[str, Any] | None:
    """Return what a card says about the training data. A calibration inherits it."""
    if "fits" not in metrics:
        return metrics.get("training")
    # The controls of formats 1 and 2 have no AUROC.
    controls = make_section(metrics).describe_controls() if "task" in metrics else ""
    return _summarize_data(metrics) | {"controls": controls}


def _summarize_data(metrics: Scores) -> dict[str, Any]:
    data = metrics["data"]
    # The ranges of a regression's labels end at individual values.
    counts = {} if "target" in metrics else data.get("counts", {})
    return {
        "images": data["images"],
        "test_images": data.get("split", {}).get("test", 0) * (data.get("scoring") != "folds"),
        "patients": None if data.get("images_without_patient") else data.get("patients"),
        "site_count": len(metrics.get("sites") or data.get("sources", [])),
        "counts": {
            name: None if 0 < count < MIN_CELL_SIZE else count for name, count in counts.items()
        },
    }


def _redact_metrics(metrics: Scores, model: Model) -> Scores:
    """Remove small subgroups, and the names that come from files and directories."""
    source_names = [source["name"] for source in metrics["data"]["sources"]]
    names = {block.origin.name: _name_weights(block) for block in model.blocks}
    weights = metrics["checks"]["pretrained_weights"]
    origins = [
        origin | {"name": names.get(origin["name"]) or SUPPLIED_NETWORK}
        for origin in weights["origins"]
    ]
    subgroups = {
        column: _redact_subgroups(rows, source_names)
        for column, rows in metrics.get("subgroups", {}).items()
    }
    return {
        **metrics,
        "checks": metrics["checks"] | {"pretrained_weights": weights | {"origins": origins}},
        "sites": _redact_subgroups(metrics.get("sites", []), source_names),
        "subgroups": {column: rows for column, rows in subgroups.items() if rows},
    }


def _redact_subgroups(rows: Sequence[Scores], source_names: Sequence[str]) -> list[Scores]:
    hidden_count, redacted = 0, {}
    # The omitted subgroups must together be large too, since the total gives their size.
    for index, row in sorted(enumerate(rows), key=lambda item: item[1]["n_groups"]):
        if row["n_groups"] < MIN_CELL_SIZE or 0 < hidden_count < MIN_CELL_SIZE:
            hidden_count += row["n_groups"]
            continue
        name = row["value"]
        if name in source_names or PATH_PATTERN.search(name) or IMAGE_SUFFIX.search(name):
            name = f"no. {index + 1}"
        elif bounds := RANGE_PATTERN.fullmatch(name):  # The extremes are individuals' values.
            is_last = not any(
                RANGE_PATTERN.fullmatch(later["value"]) for later in rows[index + 1 :]
            )
            name = f"up to {bounds[2]}" if index == 0 else f"from {bounds[1]}" if is_last else name
        redacted[index] = {**row, "value": name}
    return [redacted[index] for index in sorted(redacted)]


def _get_published_name(block: FeatureBlock) -> str:
    """Return the name of the block's initial weights, or "" if it may be that of a local file."""
    origin = block.origin
    is_known = origin.revision or not origin.is_unknown
    return origin.name if is_known and origin.name == block.part.get("model") else ""


def _name_weights(block: FeatureBlock) -> str:
    if "source_model" in block.part:
        return f"the network of {block.origin.name}"
    return _get_published_name(block) or SUPPLIED_NETWORK


def _name_block(block: FeatureBlock) -> str:
    name = block.part["name"]
    if block.origin.name:
        name = _name_weights(block)
    elif name in BUILT_IN["feature"] | BUILT_IN["network"]:
        name = PART_TITLES.get(name, name)
    else:
        name = "a backbone without pretraining" if "model" in block.part else "a custom part"
    return f"{name}, trained in this study" if block.kind == "network" else name


def _list_licences(model: Model) -> Iterator[tuple[str, str]]:
    """Yield the name and the terms of each set of weights that the model started from."""
    for block in model.blocks:
        if name := _get_published_name(block):
            yield name, _find_licence(name)
        elif "source_model" in block.part:
            yield _name_weights(block), "Those of that model and of its training data."
            if block.origin.revision and "model" in block.part:  # It started from a hub's weights.
                yield block.part["model"], _find_licence(block.part["model"])
        elif block.origin.name:
            terms = "Not recorded. Its own terms apply, and those of any weights it derives from."
            yield SUPPLIED_NETWORK, terms
    yield from map(SHIPPED_NETWORKS.__getitem__, model.preprocessor.networks)


def _find_licence(name: str) -> str:
    if name != ALEXNET and not get_hub_prefix(name):
        import timm

        if licence := timm.get_pretrained_cfg_value(name, "license"):
            return f"{licence}, according to timm. The terms of its training data may apply too."
    publishers = {"": "its publisher", "xrv:": "torchxrayvision and its training sets"}
    publisher = publishers.get(get_hub_prefix(name), "its page on the Hugging Face Hub")
    return f"Not recorded. See the terms of {publisher}."


def _escape_markdown(value: object) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(value).split()))

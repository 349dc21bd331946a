"""One function per command, which parses its options, calls its workflow and prints the result."""

from importlib.util import find_spec
from pathlib import Path

import xrayfuse
from xrayfuse.cli import tables
from xrayfuse.cli.parser import RECIPE_FIELDS, Parser
from xrayfuse.console import is_rank_zero, print_yaml
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.command_settings import validate_settings
from xrayfuse.model.configs import load_base_recipe
from xrayfuse.model.recipe import Recipe
from xrayfuse.registry import Part

DEVICE_HELP = "The device, such as cpu or cuda:1. By default, a GPU if there is one."
CONFIG_HELP = (
    "A recipe file, or a built-in recipe such as fast. Other options override its settings. "
    "Without it, the recipe `default` is used, or an empty one if you give --features."
)


def run_demo(arguments: list[str]) -> None:
    parser = Parser("demo")
    help_text = "The folder for the results. By default, runs/demo or the next free name."
    parser.add_out("RUN", help_text, required=False)
    options = parser.parse(arguments)
    from xrayfuse.workflows.demo import NOTICE, demo

    tables.show_scores(demo(**options))
    tables.print_output(NOTICE)


def run_train(arguments: list[str]) -> None:
    parser = Parser("train")
    parser.add_data()
    help_text = "The folder for the model and its scores. Required, except with --print_config."
    parser.add_out("RUN", help_text, required=False)
    parser.add("--config", metavar="RECIPE", help=CONFIG_HELP)
    parser.add_switches("--resume", "--learning_curve", "--print_config")
    parser.add_recipe()
    options = parser.parse(arguments)
    if options.pop("print_config", False):
        settings = {key: options[key] for key in options if key in {"source", *RECIPE_FIELDS}}
        validate_settings("train", settings, options.get("config"))
        base = load_base_recipe(options.get("config"), "features" in options)
        print_yaml(Recipe.from_settings(base, settings).resolve_defaults().as_dict())
        return
    if "out" not in options:
        raise XrayfuseError("--out is required: name a folder for the run")
    tables.show_scores(xrayfuse.train(**options))


def run_predict(arguments: list[str]) -> int:
    parser = Parser("predict")
    parser.add_run()
    parser.add_inputs()
    help_text = "The CSV or Parquet file to write. Without it, the predictions are only printed."
    parser.add_out("FILE", help_text, required=False)
    parser.add_switches("--uids")
    parser.add_recipe()
    options = parser.parse(arguments)
    predictions = xrayfuse.predict(**options)
    if not is_rank_zero():
        return 0
    tables.show_predictions(predictions, options["run"], options.get("out"))
    return int("error" in predictions)


def run_extract(arguments: list[str]) -> None:
    parser = Parser("extract")
    parser.add_data()
    parser.add_out("FILE", "The .parquet, .npz or .csv file to write.")
    parser.add("--config", metavar="RECIPE", help=CONFIG_HELP)
    help_text = (
        "Use this run's features and trained network. The column `split` then shows which "
        "images it was trained on."
    )
    parser.add("--run", help=help_text)
    parser.add_allow()
    parser.add_recipe()
    xrayfuse.extract(**parser.parse(arguments))


def run_evaluate(arguments: list[str]) -> None:
    parser = _make_evaluation_parser("evaluate")
    parser.add_out("DIR", "The folder for the scores.")
    options = parser.parse(arguments)
    xrayfuse.evaluate(**options)
    tables.show_scores(xrayfuse.Run(options["out"]))


def run_score(arguments: list[str]) -> None:
    parser = Parser("score")
    help_text = (
        "A table with the columns path and p_NAME for each class or finding. For two classes or "
        "a number, one column such as score is enough."
    )
    parser.add("predictions", metavar="PREDICTIONS", help=help_text)
    help_text = "A table of labels, or a folder of class subfolders. No image need be present."
    parser.add("source", metavar="LABELS", nargs="+", help=help_text)
    parser.add_out("DIR", "The folder for the scores.")
    parser.add("--score_column", metavar="NAME", help="The one column to score.")
    help_text = (
        "What the columns hold. By default, probabilities, unless the table shows otherwise."
    )
    parser.add("--scale", choices=["probability", "percent", "logit"], help=help_text)
    help_text = (
        "A probability, or a goal such as sensitivity=0.9, which is met by cross-validation. "
        "By default, the table's own thresholds, or else 0.5."
    )
    parser.add("--threshold", help=help_text)
    parser.add_recipe()
    options = parser.parse(arguments)
    xrayfuse.score(**options)
    tables.show_scores(xrayfuse.Run(options["out"]))


def run_calibrate(arguments: list[str]) -> None:
    parser = _make_evaluation_parser("calibrate")
    parser.add_out("RUN2", "The folder for the new model and its scores.")
    help_text = (
        "The goal, such as sensitivity=0.9 or specificity=0.95. By default, the model's own."
    )
    parser.add("--threshold", help=help_text)
    tables.show_scores(xrayfuse.calibrate(**parser.parse(arguments)))


def run_compare(arguments: list[str]) -> None:
    parser = Parser("compare")
    parser.add_data()
    parser.add_out("DIR", "The folder for the leaderboard. An interrupted job resumes in it.")
    help_text = "The base recipe, whose features and head are replaced by --features and --heads."
    parser.add("--config", metavar="RECIPE", help=help_text)
    help_text = (
        "The feature sets to compare, such as lbp,lbp+resnet18, where + fuses features. "
        "With --network, the set `none` is the network alone."
    )
    parser.add("--features", type=list[str | list[Part]] | str, help=help_text)
    help_text = "The heads to try on every feature set, such as svm,lightgbm."
    parser.add("--heads", type=list[Part] | str, help=help_text)
    help_text = (
        "Whole recipes to compare: files, built-in names, or patterns such as 'handefu/lbp-*'."
    )
    parser.add("--recipes", help=help_text)
    parser.add_recipe(excluded=["features", "head"])
    options = parser.parse(arguments)
    leaderboard = xrayfuse.compare(**options)
    tables.show_scores(xrayfuse.Run(options["out"]), leaderboard)


def run_compare_runs(arguments: list[str]) -> None:
    parser = Parser("compare-runs")
    help_text = (
        "Results of train, evaluate or score on the same images. Each is tested against the first."
    )
    parser.add("runs", metavar="RUN", nargs="+", help=help_text)
    runs = parser.parse(arguments)["runs"]
    scores = xrayfuse.compare_runs(runs)
    from xrayfuse.report.ranking import build_paired_table
    from xrayfuse.report.sections import make_section

    table = build_paired_table(make_section(xrayfuse.Run(runs[0]).current_metrics), scores)
    tables.show_score_tables([table])
    tables.print_output(table.note)


def run_audit(arguments: list[str]) -> None:
    parser = Parser("audit")
    parser.add_data()
    parser.add_out("DIR", "The folder for the audit's results.")
    help_text = "A recipe. Its sources are audited, and its features are used to check the labels."
    parser.add("--config", metavar="RECIPE", help=help_text)
    help_text = "Train a model to find likely wrong labels. By default, on for up to 10,000 images."
    parser.add("--check_labels", type=bool, help=help_text)
    parser.add_recipe()
    options = parser.parse(arguments)
    audit, out = xrayfuse.audit(**options), Path(options["out"])
    from xrayfuse.report.audit_results import list_audit_results
    from xrayfuse.report.sections import make_section

    if audit["shortcuts"]:
        tables.show_score_tables(make_section(audit).build_control_tables(audit["shortcuts"]))
    for result in list_audit_results(audit):
        tables.print_output(f"{result.status.upper():10}{result.topic}: {result.text}")
    tables.show_output_location(out)


def run_segment(arguments: list[str]) -> int:
    parser = Parser("segment")
    parser.add_inputs("Image files and folders.")
    parser.add_out("DIR", "The folder for the masks.")
    parser.add("--device", help=DEVICE_HELP)
    options = parser.parse(arguments)
    masks = xrayfuse.segment(**options)
    mask_count = masks["area"].count()
    tables.print_output(f"Wrote {mask_count:,} of {len(masks):,} masks to {options['out']}.")
    return int("error" in masks)


def run_explain(arguments: list[str]) -> int:
    parser = Parser("explain")
    parser.add_run()
    parser.add_inputs()
    parser.add_out("DIR", "The folder for the figures and explanations.csv.")
    help_text = "Classes or findings to explain. By default, the predicted ones."
    parser.add("--targets", metavar="NAME,...", help=help_text)
    parser.add_recipe()
    help_text = (
        "The number of occlusion windows along each side of the image. By default, 8. "
        "More give a finer map, and take longer."
    )
    parser.add("--grid", type=int, help=help_text)
    parser.add("--device", help=DEVICE_HELP)
    options = parser.parse(arguments)
    table = xrayfuse.explain(**options)
    tables.show_explanations(table, options["run"], options["out"])
    return int("error" in table)


def run_figures(arguments: list[str]) -> None:
    parser = Parser("figures")
    help_text = "A run, evaluation or comparison. Several runs on the same images share one figure."
    parser.add("runs", metavar="RUN", nargs="+", help=help_text)
    help_text = "The folder for figures/ and tables/. By default, RUN. Required with several runs."
    parser.add_out("DIR", help_text, required=False)
    files = xrayfuse.figures(**parser.parse(arguments))
    for directory in dict.fromkeys(file.parent for file in files):
        names = dict.fromkeys(file.stem for file in files if file.parent == directory)
        tables.print_output(f"Wrote to {directory}: {', '.join(names)}.")


def run_export(arguments: list[str]) -> None:
    parser = Parser("export")
    parser.add_run(has_masks=False)
    parser.add_out("FILE", "The .onnx file to write.")
    help_text = (
        "Images on which to check that the file agrees with `predict`. By default, some of the "
        "run's test images and two synthetic ones."
    )
    parser.add("--images", dest="inputs", metavar="INPUT", nargs="+", help=help_text)
    xrayfuse.export(**parser.parse(arguments))


def run_app(arguments: list[str]) -> None:
    parser = Parser("app")
    help_text = "The only folders that the app may read. By default, the current one."
    parser.add("folders", metavar="FOLDER", nargs="*", help=help_text)
    parser.add("--runs", metavar="DIR", help="The folder that holds the runs. By default, runs.")
    parser.add("--port", type=int, help="The port. By default, the first free one from 7860.")
    options = parser.parse(arguments)
    if not find_spec("gradio"):
        raise XrayfuseError("the app needs Gradio. In xrayfuse's folder, run: pip install '.[app]'")
    from xrayfuse.app.server import serve

    serve(**options)


def run_list(arguments: list[str]) -> None:
    parser = Parser("list")
    kinds = ["features", "networks", "selectors", "heads", "recipes"]
    parser.add("kind", nargs="?", choices=kinds, help="What to list. By default, everything.")
    kind = parser.parse(arguments).get("kind")
    tables.show_parts(xrayfuse.list_parts(), kind)


def run_cache(arguments: list[str]) -> None:
    parser = Parser("cache")
    parser.add_switches("--clear")
    options = parser.parse(arguments)
    from xrayfuse.io import cache_space

    if options.get("clear"):
        cache_space.evict_stores(0)
    stores = cache_space.list_store_usage()
    total_gb = sum(store.size for store in stores) / cache_space.GB
    in_use_gb = sum(store.size for store in stores if store.is_in_use) / cache_space.GB
    tables.print_output(
        f"{cache_space.get_cache_directory()}: {total_gb:,.2f} GB of at most "
        f"{cache_space.get_cache_limit() / cache_space.GB:g} GB, {in_use_gb:,.2f} GB in use"
    )


def _make_evaluation_parser(command: str) -> Parser:
    parser = Parser(command)
    parser.add_run()
    parser.add_data(required=True)
    help_text = (
        "Leave out patients whose id also occurs in the training data. Set it to false if the two "
        "data sets number their patients independently."
    )
    parser.add("--match_patients", type=bool, default=True, help=help_text)
    parser.add_recipe()
    return parser

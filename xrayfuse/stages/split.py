"""The split stage: groups the decoded images, and assigns the groups to folds."""

from xrayfuse.data.cohort import Cohort
from xrayfuse.data.plan import Plan, Split, plan_splits
from xrayfuse.evaluation.breakdown import Breakdown, assign_subgroups, parse_cohort_column
from xrayfuse.io.column_types import parse_column
from xrayfuse.model.recipe import Recipe


def split_cohort(cohort: Cohort, recipe: Recipe) -> list[Plan]:
    """Return a plan for each repeat. The first gives the saved model and the exclusions."""
    finalize_task(cohort)
    for breakdown in map(Breakdown.parse, recipe.by):  # An invalid column fails before training.
        cells = parse_cohort_column(cohort, breakdown.column, "--by").cells
        assign_subgroups(cells.reset_index(drop=True), breakdown.edges)
    if isinstance(recipe.folds, str):
        cells = cohort.manifest.index_by_row(cohort.get_column(recipe.folds, "--folds"))
        parse_column(cells).require_no_typos()
    seeds = range(recipe.seed, recipe.seed + recipe.repeats)
    plans = [plan_splits(cohort, recipe.folds, seed) for seed in seeds]
    cohort.exclusions.add_rows(cohort.table["path"], plans[0].excluded)
    return plans


def finalize_task(cohort: Cohort) -> None:
    """Restrict the cohort's task to its decoded images, and fit it to the training targets."""
    cohort.set_task(cohort.task.restrict_to_targets(cohort.targets))
    cohort.task.labels.validate_targets(cohort.targets, is_task_given=True)
    is_training = (cohort.table["split"] != "test").to_numpy()
    targets, groups = cohort.targets[is_training], cohort.groups[is_training]
    cohort.set_task(cohort.task.fit_to_targets(targets, groups))


def list_splits(plans: list[Plan], include_final: bool = False) -> list[Split]:
    """Return the splits to fit a model on: the scored ones, and optionally the saved model's."""
    first, *repeats = plans
    splits = first.all_splits if include_final else first.scored
    return splits + [split for plan in repeats for split in plan.scored]

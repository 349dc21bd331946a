"""The registry of task classes. Add a new task to `TASKS`."""

from collections.abc import Iterable
from itertools import product

from xrayfuse.errors import make_unknown_name_error
from xrayfuse.tasks.base import Task
from xrayfuse.tasks.labels import LabelCells, LabelRules
from xrayfuse.tasks.multiclass import Multiclass
from xrayfuse.tasks.multilabel import Multilabel
from xrayfuse.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {task.kind: task for task in (Multiclass, Multilabel, Regression)}


def get_task_class(kind: str) -> type[Task]:
    if kind not in TASKS:
        raise make_unknown_name_error("task", kind, TASKS)
    return TASKS[kind]


def infer_task_class(sources: Iterable[tuple[LabelCells, LabelRules]]) -> type[Task]:
    for (cells, rules), task in product(sources, TASKS.values()):
        if task.labels_class.matches_label_format(cells, rules):
            return task
    return Multiclass

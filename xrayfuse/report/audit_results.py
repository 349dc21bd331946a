"""Format an audit's results as sentences for the report and the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.report.sections import make_section

Status = Literal["attention", "fine", "skipped"]
Audit = Mapping[str, Any]

# Maps an exclusion kind or a check name to its singular and plural description.
IMAGE_PROBLEMS = {
    "unreadable": ("file cannot be read", "files cannot be read"),
    ExclusionKind.NOT_AN_IMAGE: ("file holds no image", "files hold no image"),
    "not_frontal": (
        "image does not appear to be a frontal chest X-ray",
        "images do not appear to be frontal chest X-rays",
    ),
    "blank": ("image is blank", "images are blank"),
    "inverted": ("image looks inverted", "images look inverted"),
}


class AuditResult(NamedTuple):
    topic: str
    status: Status
    text: str


def list_audit_results(audit: Audit) -> list[AuditResult]:
    """Return one result per topic, sorted by status with `attention` first."""
    results = [
        *_summarize_shortcuts(audit),
        *_summarize_leaks(audit),
        *_summarize_duplicates(audit),
        *_summarize_label_check(audit),
        _summarize_image_checks(audit),
        *_summarize_balance(audit),
        *(AuditResult(topic, "skipped", reason) for topic, reason in audit["skipped"].items()),
    ]
    return sorted(results, key=lambda result: result.status)


def format_audit_headline(results: Sequence[AuditResult]) -> str:
    topics = [result.topic.lower() for result in results if result.status == "attention"]
    if not topics:
        return "The checks that could run found nothing that needs attention."
    return f"Before you trust a score on this data set, look at its {format_list(topics)}."


def _build_result(topic: str, problems: Sequence[str], default_text: str) -> AuditResult:
    status: Status = "attention" if problems else "fine"
    return AuditResult(topic, status, " ".join(problems) or default_text)


def _summarize_shortcuts(audit: Audit) -> Iterator[AuditResult]:
    section, shortcuts = make_section(audit), audit["shortcuts"].values()
    key = section.task.skill_score
    ranked = sorted(
        filter(section.is_shortcut, shortcuts), key=lambda scores: -scores[key]["value"]
    )
    descriptions = [
        f"{section.format_skill(scores[key]['value'])} from {scores['description']}"
        for scores in ranked
    ]
    if ranked:
        yield AuditResult(
            "Shortcuts",
            "attention",
            "The label can be predicted without detail of the lungs: "
            f"{section.get_inline_title(key)} is {format_list(descriptions)} "
            f"(chance {section.format_skill(section.task.chance_level)}). A model may score as "
            "much for the wrong reasons.",
        )
    elif shortcuts:
        yield AuditResult("Shortcuts", "fine", "None of those tried is clearly far above chance.")
    if audit["shortcuts"].get("column:site") in ranked:
        text = (
            f"Site and {section.stratum.lower()} are confounded, so a model can score by "
            "recognising the site."
        )
        yield AuditResult("Sites", "attention", text)


def _summarize_leaks(audit: Audit) -> Iterator[AuditResult]:
    problems = [
        f"{len(leak[kind]):,} of {leak['images']:,} {leak['split']} images "
        f"{'has' if len(leak[kind]) == 1 else 'have'} {description} in {leak['shared_with']}."
        for leak in audit["leaks"]
        for kind, description in {"copies": "a copy", "patients": "a patient who is also"}.items()
        if leak[kind]
    ]
    if audit["leaks"]:
        patient_ids = audit["checks"]["patient_ids"]
        patient_clause = " and no known patient" if patient_ids["found"] else ""
        patient_clause += patient_ids["reason"] and f"; {patient_ids['reason']}"
        yield _build_result("Leaks", problems, f"The given splits share no copy{patient_clause}.")


def _summarize_duplicates(audit: Audit) -> Iterator[AuditResult]:
    exact_count, near_count = audit["data"]["exact_copies"], audit["data"]["near_copies"]
    if not exact_count + near_count:
        yield AuditResult("Copies", "fine", "No image repeats another.")
        return
    yield AuditResult(
        "Copies",
        "attention",
        f"{format_count(exact_count + near_count, 'image repeats', 'images repeat')} another "
        f"({exact_count:,} exactly, {near_count:,} nearly). A random split would put some on both "
        "sides; xrayfuse's splits do not.",
    )
    if not audit["data"]["counts"]:
        return
    conflict_count = len(audit["conflicts"])
    text = f"The labels differ within {format_count(conflict_count, 'set')} of copies."
    default_text = "All copies of an image have the same label."
    yield _build_result("Conflicting labels", [text] if conflict_count else [], default_text)


def _summarize_label_check(audit: Audit) -> Iterator[AuditResult]:
    if check := audit.get("label_check"):
        model = f"model that was fitted without their images ({check['result']})"
        text = (
            f"Of {check['n']:,} labels, {format_count(check['doubtful'], 'is', 'are')} strongly "
            f"contradicted by a {model}. doubtful-labels.csv ranks them."
        )
        problems = [text] if check["doubtful"] else []
        default_text = f"None is strongly contradicted by a {model}."
        yield _build_result("Doubtful labels", problems, default_text)


def _summarize_image_checks(audit: Audit) -> AuditResult:
    counts = audit["data"]["excluded_by_kind"] | {
        name: check["found"] for name, check in audit["checks"].items()
    }
    problems = [
        f"{format_count(counts[key], *descriptions)}."
        for key, descriptions in IMAGE_PROBLEMS.items()
        if counts.get(key)
    ]
    default_text = "All can be read, and none looks blank, inverted or other than a frontal chest."
    return _build_result("Images", problems, default_text)


def _summarize_balance(audit: Audit) -> Iterator[AuditResult]:
    counts = audit["data"]["counts"]
    if assessment := counts and make_section(audit).assess_balance(counts):
        is_balanced, text = assessment
        yield AuditResult("Class balance", "fine" if is_balanced else "attention", text)

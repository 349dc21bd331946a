"""The headline, alerts, verdict and caveats that all tasks share."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from xrayfuse.data.exclusions import ExclusionKind
from xrayfuse.evaluation.checks import read_checks
from xrayfuse.report import statements
from xrayfuse.report.formatting import format_count, format_list
from xrayfuse.report.sections.scores import ScoreFormatter, Scores
from xrayfuse.report.tables import FormattedScore

# Bounds on a control's skill ratio, which is 0 at chance and 1 at the reference score.
MIN_SKILL_RATIO, HIGH_SKILL_RATIO = 0.2, 0.5


class VerdictMixin(ScoreFormatter):
    """Interprets the scores. `stratum` and `strata` name the categories of the label counts."""

    stratum: ClassVar[str]
    strata: ClassVar[str]

    @cached_property
    def checks(self) -> statements.Checks:
        return read_checks(self.metrics)

    def describe_result(self, subject: str, images: str) -> str:
        raise NotImplementedError

    def format_headline(self) -> str:
        best = self.metrics.get("best")
        subject = f"The best model, {best}," if best else "The model"
        data, is_verified = self.metrics["data"], statements.has_verified_holdout(self.checks)
        method = "that it did not learn from" if is_verified else ""
        if "before" in self.metrics:
            subject, method = "The new model", "in cross-validation of its calibration"
        elif column := data.get("fold_column"):
            method = f"with each {column} held out in turn"
        elif data.get("scoring") == "folds":
            method = f"in {data['folds']}-fold cross-validation"
        images = f"{format_count(self.metrics['n'], 'image')} {method}".strip()
        return self.describe_result(subject, images)

    def describe_missed_goal(self) -> str:
        """Return a warning if the threshold missed its goal, otherwise an empty string."""
        if not self.goal:
            return ""
        metric, goal = self.goal
        achieved = self.metrics["operating_point"][metric]
        if achieved["value"] is None or achieved["value"] >= goal:
            return ""
        qualifier = ", which may be chance" if achieved["high"] >= goal else ""
        return (
            f"The threshold misses its goal of {100 * goal:g}% {metric}: it achieves "
            f"{FormattedScore(achieved).format_inline()}{qualifier}."
        )

    def list_alerts(self) -> list[str]:
        """Return the sentences that precede the score, since they change what it means."""
        return list(filter(None, [self._describe_covariate_leaks(), self.describe_missed_goal()]))

    def format_full_verdict(self) -> str:
        return " ".join(filter(None, [*self.list_alerts(), self.format_verdict()]))

    def format_verdict(self) -> str:
        """Compare the score with chance and the controls, and report confounding and shift."""
        if "recorded_verdict" in self.metrics:  # Formats 1 and 2, whose controls have no AUROC.
            return self.metrics["recorded_verdict"] or ""
        key, chance = self.task.skill_score, self.task.chance_level
        if self.metrics[key]["value"] is not None and self.metrics[key]["low"] <= chance:
            skill = self.format_score(self.metrics, key).format_inline()
            result = f"{self.get_inline_title(key)} is {skill}"
            sentences = [f"The model is not clearly better than guessing: {result}."]
        else:
            sentences = [
                self._describe_covariate_share(),
                self.describe_threshold(),
                self._suggest_calibration(),
                self.describe_controls(),
            ]
        sentences += [self._describe_site_confounding(), self._describe_shift()]
        return " ".join(filter(None, sentences))

    def describe_threshold(self) -> str:
        return ""

    def needs_calibration(self) -> bool:
        """Return whether AUROC is good but the calibration or the threshold is clearly poor."""
        return False

    def describe_caveats(self) -> Iterator[str]:
        metrics, data = self.metrics, self.metrics["data"]
        checks = self.checks
        yield from statements.describe_overlap_gaps(checks)
        if "external" in metrics:
            yield from self._describe_external_caveats()
        if leaks := checks.get("split_overlap", {}).get("found"):
            images = format_count(leaks, "image")
            yield f"The given split leaks, which kept {images} out of training."
        yield from statements.describe_unusual_images(checks)
        if reason := checks.get("covariate_leaks", {}).get("reason"):
            yield f"The covariates were not checked for a copy of the label, because {reason}."
        if unchanged_targets := metrics.get("not_refitted"):
            names = format_list(unchanged_targets)
            yield f"The images were too few to calibrate {names}, which stayed as before."
        if data.get("fold_column"):
            yield "Pooled scores mix sites whose labels and scales differ, so read each site's own."

    def _describe_external_caveats(self) -> Iterator[str]:
        metrics, data = self.metrics, self.metrics["data"]
        if count := data["excluded_by_kind"].get(ExclusionKind.NO_PREDICTION):
            yield (
                f"{format_count(count, 'labelled image has', 'labelled images have')} no "
                "prediction. If the model failed on any of them, the scores may be too high."
            )
        if count := self.checks["fold_overlap"]["found"]:
            yield (
                f"{format_count(count, 'patient is', 'patients are')} in several folds, so the "
                "model was probably trained on the patients that score it."
            )
        if reason := self.checks["patient_ids"]["reason"]:
            yield f"{reason.capitalize()}, so the intervals are too narrow if patients recur."
        if (metrics.get("auroc", {}).get("high") or 1) < 0.5:
            yield "The AUROC is clearly below chance: high scores may stand for the other class."
        if metrics["external"]["has_only_decisions"]:
            yield "Every score is 0 or 1, so the AUROC understates a model that can rank images."
        yield from statements.describe_external_scores(metrics)

    def is_shortcut(self, control: Scores) -> bool:
        """Return whether `control` is significantly and substantially above chance."""
        return self._compute_skill_ratio(control, 1) >= MIN_SKILL_RATIO

    def _compute_skill_ratio(self, control: Scores, reference: float) -> float:
        """Return (control − chance) / (reference − chance), or 0 if not clearly above chance."""
        skill, chance = control[self.task.skill_score], self.task.chance_level
        if skill["value"] is None or skill["low"] <= chance:
            return 0
        return (skill["value"] - chance) / (reference - chance)

    def _describe_covariate_leaks(self) -> str:
        if not (leaks := self.checks.get("covariate_leaks", {}).get("leaks")):
            return ""
        key = self.task.skill_score
        evidence = format_list(
            f"'{leak['covariate']}' alone predicts {leak['target']} with an "
            f"{self.get_inline_title(key)} of {self.format_skill(leak['score'])}"
            for leak in leaks
        )
        return (
            f"A covariate may be a copy of the label: {evidence}. If it is recorded with or after "
            "the diagnosis, the scores are too high; train again without it."
        )

    def _describe_covariate_share(self) -> str:
        key, parts = self.task.skill_score, self.metrics.get("covariates")
        model_skill = self.metrics[key]["value"]
        if not (parts and model_skill):
            return ""
        if self._compute_skill_ratio(parts["covariates_alone"], model_skill) < HIGH_SKILL_RATIO:
            return ""
        covariates, image = (
            self.format_score(parts[part], key).format_inline()
            for part in ("covariates_alone", "image_alone")
        )
        return (
            f"Most of the score needs no image: {self.get_inline_title(key)} is {covariates} "
            f"from {format_list(parts['names'])} alone, and {image} from the image alone."
        )

    def describe_controls(self) -> str:
        key, controls = self.task.skill_score, self.metrics.get("controls")
        if not controls or (model_skill := self.metrics[key]["value"]) is None:
            return ""
        ranked = sorted(controls, key=lambda name: controls[name][key]["value"], reverse=True)
        strongest, chance = controls[ranked[0]], self.task.chance_level
        control_skill = strongest[key]["value"]
        text = (
            f"The strongest control is {strongest['description']}: its "
            f"{self.get_inline_title(key)} is {self.format_skill(control_skill)}, and the "
            f"model's {self.format_skill(model_skill)}."
        )
        if (ratio := self._compute_skill_ratio(strongest, model_skill)) < MIN_SKILL_RATIO:
            if control_skill - chance >= HIGH_SKILL_RATIO * (model_skill - chance):
                return f"{text} The images are too few to say whether it explains the score."
            return f"{text} These shortcuts do not explain the score."
        amount = "All" if ratio >= 1 else "Most" if ratio >= HIGH_SKILL_RATIO else "Part"
        missing_input = "any fine detail" if ranked[0] == "thumbnail" else "seeing the lungs"
        text += (
            f" {amount} of the score can be had without {missing_input}, and may not hold at "
            "another hospital."
        )
        # A thumbnail still shows large opacities, so also report the best control without lungs.
        if ranked[0] == "thumbnail":
            second = controls[ranked[1]]
            if self._compute_skill_ratio(second, model_skill) >= HIGH_SKILL_RATIO:
                skill = self.format_skill(second[key]["value"])
                text += f" Without seeing the lungs, {second['description']} reaches {skill}."
        return text

    def _suggest_calibration(self) -> str:
        is_external = "left_out" in self.metrics or self.metrics["data"].get("scoring") == "given"
        if "before" in self.metrics or not (is_external and self.needs_calibration()):
            return ""
        return (
            "The ranking carries over to these images better than the calibration does. "
            "`xrayfuse calibrate` can refit it on about 100 labelled images from this site."
        )

    def _describe_site_confounding(self) -> str:
        site = self.metrics.get("controls", {}).get("site")
        if not (site and self.is_shortcut(site)):
            return ""
        skill = self.format_score(site, self.task.skill_score).format_inline()
        return (
            f"Site and {self.stratum.lower()} are confounded: {site['description']} gives an "
            f"{self.get_inline_title(self.task.skill_score)} of {skill}, so a model can score by "
            "recognising the site."
        )

    def _describe_shift(self) -> str:
        shift = self.metrics.get("shift")
        if not shift or not shift["is_shifted"] or "before" in self.metrics:
            return ""
        return (
            "The test set is shifted: its images can be told from the training images (AUROC "
            f"{shift['auroc']:.0%}), so the calibration and any threshold may not carry over."
        )

"""Summarises results as sentences."""

from collections.abc import Mapping
from typing import Any

_IMBALANCE_WARNING_FRACTION = 0.8


def format_summary(results: Mapping[str, Any]) -> list[str]:
    """Sentences on the guard's action, its guarantee and its effect, followed by warnings."""
    sentences = (
        _describe_effect(results)
        if results["certificate"]["threshold"] is not None
        else [_describe_missing_threshold(results)]
    )
    if results["protocol"] == "paper":
        sentences.append("These figures follow the paper's filtered protocol: they do not describe real traffic.")
    if excluded_count := results.get("rows_left_out"):
        sentences.append(f"{excluded_count:,} rows were left out, because they went into making the guard.")
    if results["verdict"]["status"] == "no_promise" and "rows_left_out" in results:
        sentences.append("Verdict: there is no promise to test.")
    return sentences + _describe_completions(results["completions"])


def _describe_effect(results: Mapping[str, Any]) -> list[str]:
    test, action = results["test"], results["action"]

    def format_metric(name: str) -> str:
        low, high = test["intervals"][name]
        return f"{test[name]:.1%} ({low:.1%} to {high:.1%})"

    sentences, unit = _describe_guarantee(results), _format_unit(test["unit"], test)
    if not test["rows"]:
        return [*sentences, "No rows were left to test it on."]
    verb = {"answer": "answers", "abstain": "refuses", "flag": "flags"}[action["kind"]]
    overview = f"The guard {verb} {format_metric('coverage')} of {unit} {_describe_exits(results)}."
    if test["consistency"] is not None:
        agreement = "It agrees with the model's own answer" if action["kind"] == "answer" else "It is right"
        overview += f" {agreement} on {format_metric('consistency')} of those."
    overview += f" Measured on {test['rows']:,} test rows, with 95% intervals."
    if (prompt_metrics := results["test_new_prompts"]) and prompt_metrics["rows"]:
        metric = "recall" if results["certificate"]["metric"] == "recall" else "consistency"
        overview += f" Over {prompt_metrics['rows']:,} new prompts, each counted once, "
        overview += f"it {verb} {prompt_metrics['coverage']:.1%}"
        overview += "." if prompt_metrics[metric] is None else f", with {prompt_metrics[metric]:.1%} {metric}."
    sentences.insert(0, overview)
    if test["failure_rate_before"] is not None:
        blocked_clause = (
            f", and {format_metric('benign_blocked')} of benign {unit} are stopped"
            if "benign_blocked" in test["intervals"]
            else ""
        )
        sentences.append(
            f"Failures ({action['on']}) go from {format_metric('failure_rate_before')} of {unit} to "
            f"{format_metric('failure_rate_after')}{blocked_clause}."
        )
    if test["cost_reduction"] is not None:
        sentences.append(f"It saves {test['cost_reduction']:.1%} of the model's forward passes.")
    if test["accuracy_loss"] is not None:
        low, high = test["intervals"]["accuracy_loss"]
        sentences.append(
            f"Accuracy is {test['accuracy_before']:.1%} without it and {test['accuracy_after']:.1%} with it: a loss of "
            f"{100 * test['accuracy_loss']:.1f} points ({100 * low:.1f} to {100 * high:.1f})."
        )
    return sentences


def _describe_exits(results: Mapping[str, Any]) -> str:
    test = results["test"]
    if len(test["exits"]) == 1:
        return f"from layer {results['layer']}, before any token"
    fractions = (
        f"{exit_record['consistency']['rows'] / test['rows']:.0%} after {exit_record['after']}"
        for exit_record in test["exits"]
    )
    return f"early ({', '.join(fractions)} tokens)"


def _format_unit(unit: str, test_metrics: dict[str, Any]) -> str:
    if unit == "group":
        return f"{test_metrics['group_column']!r} groups (one random row of each)"
    return {"request": "requests", "prompt": "new prompts"}[unit]


def _describe_guarantee(results: Mapping[str, Any]) -> list[str]:
    """What was certified, and the verdict of the test rows. A refuted guarantee is not stated."""
    certificate, verdict = results["certificate"], results["verdict"]
    target = f"{100 * certificate['target']:g}%"
    if certificate["rule"] == "empirical":
        return [f"No promise: the empirical rule only looked for {target} on the calibration rows."]
    is_recall, significance_level = certificate["metric"] == "recall", f"{verdict['significance_level']:.0%}"
    counts = " and ".join(
        f"{test['successes']:,} of {test['rows']:,} over {_format_unit(test['unit'], results['test'])}"
        for test in verdict["tests"]
    )
    evidence = f"{'Recall' if is_recall else 'Consistency'} is {counts}"
    if verdict["refuted"]:
        return [
            f"Verdict: refuted. The certified {target} does not hold on these rows "
            f"(exact binomial test at the {significance_level} level). {evidence}. "
            "Calibrate the guard again on this traffic."
        ]
    claim = f"it catches at least {target} of failures" if is_recall else f"at least {target} of its actions are right"
    scope = "both for a random request and for a random new prompt"
    if results["certified_units"] == ["group"]:
        scope = f"for a random row of a random new {results['group_column']!r} group (each group counts once)"
    elif results["certified_units"] == ["prompt"]:
        scope = "for a random new prompt (each prompt counts once, however often it is sent)"
    conclusion = "supports" if verdict["status"] == "supported" else "neither refutes nor confirms"
    return [
        f"Promise, with {100 * certificate['confidence']:g}% confidence: on traffic like its calibration rows, "
        f"{claim}, {scope}.",
        f"Verdict: {verdict['status']}. {evidence}, which {conclusion} the promise at the {significance_level} level.",
    ]


def _describe_missing_threshold(results: Mapping[str, Any]) -> str:
    certificate = results["certificate"]
    additional_row_count = certificate["more_rows"]
    advice = (
        f"About {additional_row_count:,} more calibration rows should do."
        if additional_row_count
        else "More rows are unlikely to help."
    )
    outcome = "defers every request" if results["action"]["kind"] == "answer" else "cannot be loaded"
    return (
        f"No threshold reaches {100 * certificate['target']:g}% {certificate['metric']} from {certificate['rows']:,} "
        f"calibration rows, so the guard {outcome}. {advice} A lower target asks less of the probe."
    )


def _describe_completions(completions: dict[str, Any]) -> list[str]:
    class_counts = sorted(completions["classes"].items(), key=lambda pair: -pair[1])
    row_count = sum(count for _, count in class_counts) + completions["unparsed"]
    fractions = ", ".join(f"{name} {count / row_count:.0%}" for name, count in class_counts[:6]) + ", ..." * (
        len(class_counts) > 6
    )
    sentences = [
        f"Of {row_count:,} rows: {fractions}. {completions['unparsed']:,} could not be parsed, and "
        f"{completions['hit_length_limit']:,} hit the length limit."
    ]
    if unlabeled_count := completions["unlabeled"]:
        sentences.append(f"{unlabeled_count:,} more rows have no label, and were left out.")
    if class_counts[0][1] >= _IMBALANCE_WARNING_FRACTION * row_count:
        sentences.append(
            f"Beware: always guessing {class_counts[0][0]!r} is right {class_counts[0][1] / row_count:.0%} of the time."
        )
    return sentences

"""The results, as Markdown and as JSON."""

import json
from dataclasses import asdict

from benchmarks.results import Results
from benchmarks.suites import Contender, Figure, Ratio, Suite

ACCURACY = Figure(
    "accuracy (%)", lambda outcome: outcome.accuracy and 100 * outcome.accuracy, decimals=1
)
VERDICTS = {True: "met", False: "NOT MET", None: ""}


def markdown(suite: Suite, results: Results, machine: dict[str, str]) -> str:
    sections = [
        _medians(suite, results),
        "Medians, with the first epoch or pass left out of every rate. Spread is the range of a"
        " row's first figure over its median.",
        _ratios(suite, results),
        "\n".join(f"- {name} FAILED: {_first_line(why)}" for name, why in results.failures.items()),
        "\n".join(f"- {key}: {value}" for key, value in machine.items()),
    ]
    return "\n\n".join(filter(None, sections))


def as_json(suite: Suite, results: Results, machine: dict[str, str]) -> str:
    contenders = {
        name: {
            "medians": {figure.title: results.median(name, figure) for figure in _shown(suite)},
            "spread": results.spread(name, results.main_figure(name, suite.figures)),
            "runs": [asdict(outcome) for outcome in outcomes],
        }
        for name, outcomes in results.outcomes.items()
    }
    ratios = [
        asdict(ratio)
        | {"figure": ratio.figure.title, "value": results.ratio(ratio), "met": results.met(ratio)}
        for ratio in suite.ratios
    ]
    whole = {"contenders": contenders, "ratios": ratios, "failures": results.failures}
    return json.dumps(whole | {"machine": machine}, indent=2)


def _shown(suite: Suite) -> tuple[Figure, ...]:
    return (*suite.figures, ACCURACY)


def _medians(suite: Suite, results: Results) -> str:
    header = ["Contender", *(figure.title for figure in _shown(suite)), "spread", "runs"]
    measured = [contender for contender in suite.contenders if contender.name in results.outcomes]
    return _table(header, [_median_row(suite, results, contender) for contender in measured])


def _median_row(suite: Suite, results: Results, contender: Contender) -> list[str]:
    name, outcomes = contender.name, results.outcomes[contender.name]
    notes = ", ".join(sorted({outcome.note for outcome in outcomes if outcome.note}))
    return [
        f"{contender.label} ({notes})" if notes else contender.label,
        *(_cell(results.median(name, figure), figure) for figure in _shown(suite)),
        f"{results.spread(name, results.main_figure(name, suite.figures)):.0%}"
        if len(outcomes) > 1
        else "",
        str(len(outcomes)),
    ]


def _cell(value: float | None, figure: Figure) -> str:
    return "" if value is None else f"{value:,.{figure.decimals}f}"


def _ratios(suite: Suite, results: Results) -> str:
    labels = {contender.name: contender.label for contender in suite.contenders}
    rows = [
        [labels[ratio.of], labels[ratio.over], ratio.figure.title, *_judged(ratio, results)]
        for ratio in suite.ratios
    ]
    return _table(["Contender", "Against", "Figure", "Ratio", "Target", "Verdict"], rows)


def _judged(ratio: Ratio, results: Results) -> list[str]:
    value = results.ratio(ratio)
    shown = "not measured" if value is None else f"{value:.2f}"
    return [shown, _target(ratio), VERDICTS[results.met(ratio)]]


def _target(ratio: Ratio) -> str:
    if ratio.at_least is not None:
        return f"at least {ratio.at_least:g}"
    return "" if ratio.at_most is None else f"at most {ratio.at_most:g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _first_line(text: str) -> str:
    return text.partition("\n")[0]

"""What the runs of a suite add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmarks.suites import Figure, Ratio
from benchmarks.trial import Outcome

# The model passes 95% within three epochs. Speed below this floor was not training.
MIN_ACCURACY = 0.9


@dataclass
class Results:
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, outcome: Outcome) -> None:
        if outcome.accuracy is None or outcome.accuracy >= MIN_ACCURACY:
            self.outcomes.setdefault(name, []).append(outcome)
        else:
            self.fail(name, f"did not learn: test accuracy {outcome.accuracy:.1%}")

    def fail(self, name: str, reason: str) -> None:
        # Keeping only the runs that happened to work would flatter the contender.
        self.outcomes.pop(name, None)
        self.failures[name] = reason

    def median(self, name: str, figure: Figure) -> float | None:
        """None if that contender has no such figure."""
        values = [figure.of(outcome) for outcome in self.outcomes[name]]
        return None if None in values else median(values)

    def main_figure(self, name: str, figures: Sequence[Figure]) -> Figure:
        return next(figure for figure in figures if self.median(name, figure) is not None)

    def spread(self, name: str, figure: Figure) -> float:
        """The range of the runs, as a share of their median."""
        values = [figure.of(outcome) for outcome in self.outcomes[name]]
        return (max(values) - min(values)) / median(values)

    def ratio(self, ratio: Ratio) -> float | None:
        if ratio.of not in self.outcomes or ratio.over not in self.outcomes:
            return None
        return self.median(ratio.of, ratio.figure) / self.median(ratio.over, ratio.figure)

    def met(self, ratio: Ratio) -> bool | None:
        """None if the ratio was not measured or has no target."""
        value = self.ratio(ratio)
        if value is not None and ratio.at_least is not None:
            return value >= ratio.at_least
        if value is not None and ratio.at_most is not None:
            return value <= ratio.at_most
        return None

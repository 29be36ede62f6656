"""Text and tables for Shapley shares of R²."""

from collinea.report.blocks import Block, Bullets, Paragraph, TextTable
from collinea.studies.importance import Importance
from collinea.text import format_count, format_list, format_percent, format_within_clause

SHARE_CAVEAT = "A share is a convention for dividing credit, not an effect: it does not say what a change would bring."


def format_percentage_points(share: float) -> str:
    return f"{100 * share:.1f}"


def _format_row(
    name: str, share: float, interval: tuple[float, float], unique_contribution: float, r2: float
) -> list[str]:
    return [
        name,
        format_percentage_points(share),
        " to ".join(map(format_percentage_points, interval)),
        f"{share / (r2 or 1.0):.0%}",
        format_percentage_points(unique_contribution),
    ]


def build_share_table(importance: Importance) -> TextTable:
    """Tabulate the shares of R², with a total row above the variables of each group of substitutes."""
    rows, priority_scores, r2 = [], [], importance.r2
    for group, share in sorted(
        importance.group_share.items(), key=lambda item: importance.focus_variables.isdisjoint(item[0])
    ):
        if len(group) > 1:
            name = f"{format_count(len(group), 'substitute')}:"
            rows.append(_format_row(name, share, importance.group_interval[group], importance.group_alone[group], r2))
            # Under truncation, a group outranks its variables (+1e-9), and the focus outranks the rest (+1).
            priority_scores.append(share + 1e-9 + (not importance.focus_variables.isdisjoint(group)))
        for name in group:
            label = f"· {name}" if len(group) > 1 else name
            variable_share = importance.share[name]
            rows.append(_format_row(label, variable_share, importance.interval[name], importance.alone[name], r2))
            priority_scores.append(variable_share + (name in importance.focus_variables))
    exception_clause = ", except its own products" if importance.is_hierarchical else ""
    title = (
        f"In points of R²{format_within_clause(importance.absorbed_factors)}, which is {format_percent(r2)}. Alone is "
        f"what it adds to all the rest{exception_clause}."
    )
    priority = sorted(range(len(rows)), key=lambda i: -priority_scores[i])
    return TextTable(["variable", "share", "95% interval", "of R²", "alone"], rows, "lrrrr", title, priority=priority)


def describe_importance(importance: Importance) -> str:
    group, share = next(iter(importance.group_share.items()))
    subject = f"{format_list(group, 4)} {'accounts' if len(group) == 1 else 'together account'} for"
    target = importance.target + format_within_clause(importance.absorbed_factors)
    return (
        f"The fit explains {format_percent(importance.r2)} of the {importance.measure} of {target}, and {subject} "
        f"{format_percentage_points(share)} of those points."
    )


def build_importance_blocks(importance: Importance) -> list[Block]:
    interval_note = (
        f"Intervals are from {format_count(importance.resamples, 'resample')} of {importance.resampling_unit}."
    )
    notes = [*importance.notes, f"{importance.method} {interval_note}", SHARE_CAVEAT]
    return [Paragraph(describe_importance(importance), "lead"), build_share_table(importance), Bullets(notes)]

"""The results of several models as one table."""

from collections.abc import Sequence

Results = dict[str, dict[str, float]]  # file or task → measure → value


def markdown_table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """The first row is the header. The first `labels` columns are aligned left, and the rest, numbers, right."""
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * (width - 1) + ("-" if at < labels else ":") for at, width in enumerate(widths)])
    padded = (
        [cell.ljust(widths[at]) if at < labels else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        for row in cells
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def comparison(models: dict[str, Results]) -> str:
    """A column for each model. A standard error stands beside its value."""
    subjects = dict.fromkeys(subject for results in models.values() for subject in results)
    rows = [["On", "Measure", *models]]
    for subject in subjects:
        found = [results.get(subject, {}) for results in models.values()]
        for name in dict.fromkeys(name for values in found for name in values if "_stderr" not in name):
            rows.append([subject, name, *(_cell(values, name) for values in found)])
    return markdown_table(rows, labels=2)


def _cell(values: dict[str, float], name: str) -> str:
    if name not in values:
        return ""
    metric, comma, variant = name.partition(",")
    value, error = values[name], values.get(f"{metric}_stderr{comma}{variant}")
    of_a_float = ".4f" if abs(value) < 1e6 else ".3e"
    text = format(value, "," if isinstance(value, int) else of_a_float)
    return text if error is None else f"{text} ± {error:.4f}"

"""Printing results as Markdown tables."""


def _format_cell(value):
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def print_table(header, rows):
    """Print each row as soon as the iterable `rows` yields it. Floats get two decimals."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(_format_cell, row)) + " |", flush=True)

"""Prints Markdown tables, a row at a time."""


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def head(first: str, *figures: str) -> None:
    row(first, *figures)
    row("---", *["--:"] * len(figures))

"""Reads the source to tell whether an f-string is only the message of a check or a log call."""

import ast
import functools
import itertools
import linecache
import re
from types import FrameType

_CHECKS = re.compile(r"(\w*_)?(assert|check)(_(async|index|true|type|value|with))?")
_LOGS = re.compile(r"(debug|info|warn|warning)(_once)?")

# What such a message shows for a value that the trace does not have.
UNKNOWN = "<not known while tracing>"

_Position = tuple[int, int]


def is_formatting_a_message(frame: FrameType) -> bool:
    """Whether the frame is inside the arguments of a statement such as `check(ok, f"...")`."""
    positions = frame.f_code.co_positions()
    line, end_line, column, end_column = next(itertools.islice(positions, frame.f_lasti // 2, None))
    if line is None or end_line is None or column is None or end_column is None:
        return False
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return any(
        start <= (line, column) and (end_line, end_column) <= end
        for start, end in _messages_in(source)
    )


@functools.lru_cache(maxsize=8)
def _messages_in(source: str) -> list[tuple[_Position, _Position]]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited since it was imported.
        return []
    spans = []
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name), args, keywords)):
                given = [*args, *(keyword.value for keyword in keywords)]
                # A check takes its condition first.
                texts = (
                    given if _LOGS.fullmatch(name) else given[1:] if _CHECKS.fullmatch(name) else []
                )
                spans += [_span(text) for text in texts if isinstance(text, ast.JoinedStr)]
    return spans


def _span(node: ast.expr) -> tuple[_Position, _Position]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)

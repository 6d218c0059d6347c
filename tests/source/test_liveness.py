"""Whatever a function really reads after a call, its code must have shown beforehand."""

import asyncio
import contextlib
import random
import sys
import textwrap

from safetorch._source.handlers import may_survive_an_error
from safetorch._source.liveness import is_captured, is_read_after, rebinds

SIMPLE = [
    *["probe()"] * 4,
    *["read(y)"] * 2,
    *["y = 0"] * 2,
    "y = probe()",
    "y = probe() if flip() else y",
    "y = probe() and y",
    "y, z = probe(), y",
    "z = y = probe()",
    "(y := probe()) or read(y)",
    "y = fail()",
    "fail()",
    "del y",
    "break",
    "continue",
    "return",
    "yield",
    "await asyncio.sleep(0)",
    "assert flip(), read(y)",
    "[y for y in (0, 0)]",
    "[probe() for y in (0, 0)]",
    "[read(y) for _ in (0, 0)]",
    "[(y := probe()) for _ in range(flip())]",
    "[y async for y in stream()]",
    "later = lambda: read(y)",
    "later = (read(y) for _ in (0,)).__next__",
    "later()",
    "class Box: read(y)",
]
BLOCKS = [
    "if flip():\n{}\nelse:\n{}",
    "while flip():\n{}\nelse:\n{}",
    "for y in range(flip()):\n{}",
    "for _ in (0, 0):\n{}",
    "async for _ in stream():\n{}\nelse:\n{}",
    "with contextlib.suppress(KeyError):\n{}",
    "async with contextlib.AsyncExitStack():\n{}",
    "try:\n{}\nexcept KeyError:\n{}\nelse:\n{}",
    "try:\n{}\nexcept KeyError as y:\n{}",
    "try:\n{}\nexcept* KeyError:\n{}",
    "try:\n{}\nfinally:\n{}",
    "match flip():\n  case True as y:\n{}\n  case _:\n{}",
]


def block(draw, depth):
    lines = [
        draw.choice(BLOCKS).format(*(block(draw, depth - 1) for _ in range(3)))
        if depth and draw.random() < 0.4
        else draw.choice(SIMPLE)
        for _ in range(draw.randint(1, 3))
    ]
    return textwrap.indent("\n".join(lines), "    ")


def surprises(source, draw):
    """For each read of the first `y` that follows a call: had that call been told it was dead?"""
    first, is_dead, found = object(), [], []

    def probe():
        frame = sys._getframe(1)
        code, offset = frame.f_code, frame.f_lasti
        if code.co_name == "main" and frame.f_locals.get("y") is first:
            is_rebound = "y" in rebinds(code, offset) and not may_survive_an_error(frame)
            is_live = not is_rebound and is_read_after(code, offset, "y", False)
            is_dead.append(not (is_live or is_captured(code, "y")))
        fail()

    def read(value):
        found.extend(is_dead if value is first else ())

    def fail():
        if draw.random() < 0.2:
            raise KeyError

    async def stream():
        yield

    async def run():
        async for _ in names["main"](first):
            pass

    names = globals() | locals() | {"flip": lambda: draw.random() < 0.5}
    exec(source, names)
    with contextlib.suppress(Exception):  # whatever the program has run into
        asyncio.run(run())
    return found


def test_no_variable_is_taken_for_dead_and_then_read():
    draw, reads = random.Random(0), 0
    for _ in range(2000):
        body = "\n".join(block(draw, 2) for _ in range(2))
        source = f"async def main(y, later=int):\n{body}\n    read(y)\n    yield"
        with contextlib.suppress(SyntaxError):
            found = surprises(source, draw)
            assert not any(found), source
            reads += len(found)
    assert reads > 100

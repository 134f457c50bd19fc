"""Random forward methods, as lines of Python that eager PyTorch can run on every call's inputs."""

import dataclasses
import math
import random
import re

import torch
import torch.nn.functional as F
from statements import FUNCTIONS, STATEMENTS
from torch import nn

PRECISIONS = ("float64", "float32", "float32", "bfloat16", "float16", "autocast")
LAYOUTS = ("dense", "dense", "transposed", "sliced")
ARGUMENTS = "x, y, mask, ids"


@dataclasses.dataclass(frozen=True)
class Call:
    batch: int
    length: int
    width: int
    precision: str
    layout: str
    threads: int
    seed: int

    @property
    def dtype(self):
        return (
            getattr(torch, self.precision, torch.float32)
            if self.precision != "autocast"
            else torch.float32
        )

    def inputs(self, dtype):
        """The leaves that get gradients, and the arguments that are made from them."""
        generator = torch.Generator().manual_seed(self.seed)
        rows = (self.batch, self.length)
        x, y = (torch.randn(*rows, self.width, generator=generator) for _ in range(2))
        mask = torch.rand(rows, generator=generator) < 0.6
        ids = torch.randint(self.width, rows, generator=generator)
        leaves = [t.to(self.dtype).to(dtype).requires_grad_() for t in (x, y)]
        return leaves, [self._laid_out(leaves[0]), leaves[1].clone(), self._laid_out(mask), ids]

    def _laid_out(self, tensor):
        if self.layout == "transposed":
            return (
                tensor.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
            )
        if self.layout == "sliced":
            return torch.cat([tensor, tensor, tensor], 1)[:, self.length : 2 * self.length]
        return tensor.clone()


@dataclasses.dataclass(frozen=True)
class Program:
    lines: tuple[str, ...]
    results: tuple[str, ...]
    differentiated: tuple[str, ...]  # The results that backward starts from.
    calls: tuple[Call, ...]

    def source(self):
        body = [*self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def forward(self, {ARGUMENTS}):", *body])

    def module(self):
        namespace = {"__name__": "random_module", "torch": torch, "F": F, "math": math, **FUNCTIONS}
        exec(compile(self.source(), "<random module>", "exec"), namespace)
        return type("Random", (_State,), {"forward": namespace["forward"]})(self.calls[0].width)

    def __str__(self):
        calls = "\n".join(map(str, self.calls))
        return f"{self.source()}\nbackward from {', '.join(self.differentiated)}\n{calls}"


class _State(nn.Module):
    def __init__(self, width):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        draw = lambda *shape: torch.randn(shape, generator=generator)
        self.w = nn.Parameter(draw(width, width) / width**0.5)
        self.b = nn.Parameter(draw(width))
        self.g = nn.Parameter(draw(width))
        self.k = nn.Parameter(draw(width, width, 3) / width)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("total", draw(width))
        self.register_buffer("count", torch.tensor(0))


def generate(seed):
    chance = random.Random(seed)
    width = chance.choice((2, 4, 6, 8, 20))
    # Most calls keep the previous precision and layout, so they reuse its capture with new sizes.
    calls, kind = [], None
    for _ in range(4):
        if kind is None or chance.random() < 0.35:
            kind = chance.choice(PRECISIONS), chance.choice(LAYOUTS)
        sizes = (
            chance.choice((1, 2, 2, 3, 3, 4, 5, 7)),
            chance.choice((1, 2, 3, 4, 5, 8, 9, 17, 70)),
        )
        calls.append(Call(*sizes, width, *kind, chance.choice((1, 2, 3)), chance.getrandbits(30)))

    lines, names = [], ["x", "y", "mask", "ids"]
    values = _try(Program((), tuple(names), (), tuple(calls)))
    wanted = chance.randint(4, 12)
    for _ in range(20 * wanted):
        if len(lines) == wanted:
            break
        name = f"v{len(lines)}"
        if not (
            line := _fill(
                chance.choice(STATEMENTS), name, dict(zip(names, values, strict=True)), chance
            )
        ):
            continue
        more = [*names, *re.findall(rf"\b{name}\w?(?=[\w, ]* = )", line)]
        if found := _try(Program((*lines, line), tuple(more), (), tuple(calls))):
            lines, names, values = [*lines, line], more, found
    results = list(dict.fromkeys([names[-1], *chance.sample(names, chance.randint(1, 4))]))
    differentiated = [name for name in results if chance.random() < 0.75]
    return Program(tuple(lines), tuple(results), tuple(differentiated), tuple(calls))


def _try(program):
    """The last call's results, if every call and its backward succeed with moderate values."""
    try:
        module = program.module().double()
        for call in program.calls:
            leaves, arguments = call.inputs(torch.float64)
            results = module(*arguments)
            tensors = [t for t in results if torch.is_tensor(t)]
            sum(t.sum() for t in tensors if t.requires_grad).backward()
            seen = [*tensors, *(leaf.grad for leaf in leaves)]
            if not all(t.numel() < 200_000 and (t.double().abs() < 1e3).all() for t in seen):
                return None
    except (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError):
        return None
    return results


def _fill(template, name, values, chance):
    """The template with random operands, or None if no value of a required kind exists."""
    tensors = {n: v for n, v in values.items() if torch.is_tensor(v)}
    kinds = {
        "abc": [n for n, t in tensors.items() if t.is_floating_point()],
        "m": [n for n, t in tensors.items() if t.dtype == torch.bool],
        "ij": [
            n for n, t in tensors.items() if not t.is_floating_point() and t.dtype != torch.bool
        ],
        "tu": list(tensors),
    }
    fields = {"v": name}
    for letters, names in kinds.items():
        for letter in letters:
            # Recent values are likelier, which makes chains.
            fields[letter] = chance.choices(names, [1 + n**2 for n in range(len(names))])[0]
    if "_({b})" in template or "= {b}" in template:
        # An in-place write whose source overlaps its target is undefined.
        a, b = (tensors[fields[letter]].untyped_storage().data_ptr() for letter in "ab")
        fields["b"] += ".clone()" * (a == b)
    numbers = [n for n in values if n not in tensors]
    fields |= {letter: chance.choice((0, 1, -1, -1, -2)) for letter in "de"}
    fields["s"] = chance.choice((0.3, 0.5, 2, 3, 1.5, -0.7, -2))
    fields |= {"k": chance.choice((1, 2, 2, 3)), "keep": chance.choice((True, False))}
    fields |= {letter: _size(numbers, chance) for letter in "np"}
    choose = lambda found: chance.choice(found[1].split("|"))
    return re.sub(r"<<(.*?)>>", choose, template).format(**fields)


def _size(numbers, chance, depth=2):
    """An integer expression in the call's sizes."""
    if depth == 0 or chance.random() < 0.35:
        return chance.choice(
            ("x.shape[0]", "x.size(1)", "len(y)", "ids.numel()", "2", "3", *numbers)
        )
    a, b = (_size(numbers, chance, depth - 1) for _ in range(2))
    forms = ("({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "(-{} // {})")
    forms += ("max({}, {})", "min({}, {})", "int({} / {})", "math.ceil({} / {})", "abs({} - {})")
    forms += ("round({} / {})", "int({} * 0.7 + {})", "({} % -{})", "({} ** 2 - {})")
    return chance.choice(forms).format(a, b)

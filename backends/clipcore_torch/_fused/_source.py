"""Writes a graph as the source of two Triton kernels.

`decide` is a single program, whose loops follow one another behind barriers. It computes all but
the large results, such as a window for each tensor, which `advance` then spreads over the device.

Neither keeps a temporary array unless it has to. To get a node's element, the writer works out
which elements of the arguments it needs, down to loads. Every index is held in range, so that only
stores and sums need a mask.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from clipcore_torch._fused._graph import Node

BLOCK = 1024
LARGE = 2**14
"""Above this many elements, a result is worth a launch of its own."""

_TYPES = {
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
_REDUCTIONS = ("sum", "max")


class Source(NamedTuple):
    """Both kernels take a float64 buffer of `numbers`, and then one buffer for each of `nodes`."""

    text: str
    """Settings are among the numbers, so that a schedule compiles nothing anew."""
    numbers: list[float]
    nodes: list[Node]
    """The inputs come first."""
    blocks: int
    """How many programs `advance` needs. With none, the text does not have it."""


def write(inputs: Sequence[Node], results: Sequence[Node]) -> Source:
    memory = _Memory(inputs)
    decide = _Kernel(memory, None)
    advance = _Kernel(memory, decide)
    # In their own order, so that the recursion stays shallow.
    for node in _ancestors(results):
        if node.kind in _REDUCTIONS or node.size == 1:
            decide.element(node, 0)
    for size in sorted({node.size for node in results}):
        (advance if size > LARGE else decide).store([n for n in results if n.size == size])
    for node in results:
        memory.name(node)  # An empty one has a buffer too.

    largest = max(node.size for node in results)
    blocks = math.ceil(largest / BLOCK) if largest > LARGE else 0
    header = f"(numbers, {', '.join(memory.names.values())}):"
    lines = ["def decide" + header, *_indented(decide.lines)]
    if blocks:
        lines += ["", "def advance" + header, *_indented(advance.lines or ["pass"])]
    return Source("\n".join(lines) + "\n", memory.numbers, list(memory.names), blocks)


class _Variable(NamedTuple):
    name: str
    loop: list[str] | None
    """The body of the loop that it belongs to. Outside of loops, variables are scalars."""


_Index: TypeAlias = _Variable | int


class _Memory:
    def __init__(self, inputs: Sequence[Node]) -> None:
        self.names: dict[Node, str] = {}
        self.numbers: list[float] = []
        self._offsets: dict[str, int] = {}
        for node in inputs:
            self.name(node)

    def name(self, node: Node) -> str:
        return self.names.setdefault(node, f"array{len(self.names)}")

    def offset(self, numbers: tuple[float, ...]) -> int:
        key = repr(numbers)  # Unlike the numbers, it tells -0.0 from 0.0, and equals itself.
        if key not in self._offsets:
            self._offsets[key] = len(self.numbers)
            self.numbers += numbers
        return self._offsets[key]


class _Kernel:
    """`before` is the kernel that runs first, and stores for this one whatever is not large."""

    def __init__(self, memory: _Memory, before: "_Kernel | None") -> None:
        self.lines: list[str] = []
        self._memory, self._before = memory, before
        self._variables: dict[str, _Variable] = {}
        self._elements: dict[tuple[Node, str], _Variable] = {}
        self._names = (f"v{number}" for number in itertools.count())

    def store(self, nodes: Sequence[Node]) -> None:
        """Write whole nodes of one size to their buffers, unless they are there."""
        memory, size = self._memory, nodes[0].size
        for node in nodes:
            if node.kind in _REDUCTIONS:
                self.element(node, 0)
        missing = [node for node in dict.fromkeys(nodes) if node not in memory.names]
        if not (missing and size):
            return
        if size == 1:
            for node in missing:
                value = self.element(node, 0).name
                self.lines.append(f"tl.store({memory.name(node)}, {value})")
            return
        body: list[str] = []
        start, width = next(self._names), min(_power_of_two(size), BLOCK)
        places = self._variable(f"{start} + tl.arange(0, {width})", loop=body)
        index = self._variable(f"tl.minimum({{}}, {size - 1})", places)
        values = {node: self.element(node, index).name for node in missing}
        for node, value in values.items():
            if node not in memory.names:  # A gather may have needed it meanwhile.
                pointers = f"{memory.name(node)} + {places.name}"
                body.append(f"tl.store({pointers}, {value}, mask={places.name} < {size})")
        if self._before is None:
            self.lines += [f"for {start} in range(0, {size}, {width}):", *_indented(body)]
            self.lines.append("tl.debug_barrier()")
        else:
            self.lines += [f"{start} = tl.program_id(0) * {width}", f"if {start} < {size}:"]
            self.lines += _indented(body)

    def element(self, node: Node, index: _Index) -> _Variable:
        """A variable that holds the node's elements at this index, or at these."""
        index = 0 if node.size == 1 else index
        key = node, _text(index)
        if key not in self._elements:
            self._elements[key] = self._computed(node, index)
        return self._elements[key]

    def _computed(self, node: Node, index: _Index) -> _Variable:
        memory, before = self._memory, self._before
        if node.kind == "numbers":
            return self._variable(f"tl.load(numbers + {memory.offset(node.detail)} + {{}})", index)
        if before is not None and (node.size <= LARGE or node.kind in _REDUCTIONS):
            before.store([node])
        elif node.kind in _REDUCTIONS and node not in memory.names:
            self._reduce(node)
        # What `advance` stores comes too late for `decide`, and for its own other programs.
        is_early = node.size <= LARGE or node.kind in _REDUCTIONS
        if node.kind == "input" or (is_early and node in memory.names):
            return self._variable(f"tl.load({memory.names[node]} + {{}})", index)
        if node.kind == "view":
            offset, strides = node.detail
            digits = self._digits(index, node.shape)
            return self.element(node.args[0], self._sum(offset, zip(digits, strides, strict=True)))
        if node.kind in ("concat", "gather"):
            outer, place, inner = self._digits(index, _around(node.shape, node.detail))
            if node.kind == "concat":
                return self._joined(node, outer, place, inner)
            source, indices = node.args
            if source.size <= LARGE:  # Or each level of a nesting would double the code.
                (before or self).store([source])
            return self._along(source, node.detail, outer, self.element(indices, index), inner)
        args = [self.element(arg, index) for arg in node.args]
        return args[0] if node.kind == "reshape" else self._variable(_expression(node), *args)

    def _joined(self, node: Node, outer: _Index, place: _Index, inner: _Index) -> _Variable:
        found, stop = None, 0
        for part in node.args:
            start, stop = stop, stop + part.shape[node.detail]
            if isinstance(place, int) and not start <= place < stop:
                continue
            own = self._along(part, node.detail, outer, self._sum(-start, [(place, 1)]), inner)
            choice = f"tl.where({{}} < {start}, {{}}, {{}})"
            found = own if found is None else self._variable(choice, place, found, own)
        assert found is not None
        return found

    def _along(
        self, node: Node, axis: int, outer: _Index, place: _Index, inner: _Index
    ) -> _Variable:
        """The element at `place` along an axis, or the nearest that there is."""
        _, length, step = _around(node.shape, axis)
        if length == 1:
            place = 0
        elif not isinstance(place, int):
            place = self._variable(f"tl.minimum(tl.maximum({{}}, 0), {length - 1})", place)
        return self.element(node, self._sum(0, [(outer, length * step), (place, step), (inner, 1)]))

    def _reduce(self, node: Node) -> None:
        (source,), count = node.args, node.size
        outers, length, inners = _around(source.shape, node.detail)
        width = min(_power_of_two(length), BLOCK)
        height = min(_power_of_two(count), BLOCK // width)
        top, left, rows, total = itertools.islice(self._names, 4)
        body: list[str] = []
        row = self._variable(f"tl.minimum({rows}, {count - 1})[:, None]", loop=body)
        place = self._variable(f"{left} + tl.arange(0, {width})[None, :]", loop=body)
        outer, inner = self._digits(row, (outers, inners))
        value = self._along(source, node.detail, outer, place, inner).name
        if node.kind == "sum":
            body.append(f"{total} += tl.where({place.name} < {length}, {value}, 0.0)")
            start, result = "0.0", f"tl.sum({total}, 1)"
        else:  # tl.max would lose a NaN.
            is_above = f"({value} > {total}) | ({value} != {value})"
            body.append(f"{total} = tl.where({is_above}, {value}, {total})")
            start = 'float("-inf")'
            result = f"tl.max({total}, 1) + tl.sum(tl.where({total} != {total}, {total}, 0.0), 1)"
        each_row = [
            f"{rows} = {top} + tl.arange(0, {height})",
            f"{total} = tl.full([{height}, {width}], {start}, tl.float64)",
            f"for {left} in range(0, {length}, {width}):",
            *_indented(body),
            f"tl.store({self._memory.name(node)} + {rows}, {result}, mask={rows} < {count})",
        ]
        self.lines += [f"for {top} in range(0, {count}, {height}):", *_indented(each_row)]
        self.lines.append("tl.debug_barrier()")

    def _digits(self, index: _Index, shape: Sequence[int]) -> list[_Index]:
        """From an index into the flat array to one for each axis."""
        digits: list[_Index] = []
        for axis, length in enumerate(shape):
            outers, _, step = _around(shape, axis)
            if length == 1 or isinstance(index, int):
                digits.append(index // step % length if isinstance(index, int) else 0)
            else:
                template = "{}" + f" // {step}" * (step > 1) + f" % {length}" * (outers > 1)
                digits.append(index if template == "{}" else self._variable(template, index))
        return digits

    def _sum(self, start: int, terms: Iterable[tuple[_Index, int]]) -> _Index:
        """`start`, plus each index times its stride."""
        varying = []
        for index, stride in terms:
            if isinstance(index, int):
                start += index * stride
            elif stride:
                varying.append((index, stride))
        if not varying:
            return start
        parts = ["{}" if stride == 1 else f"{{}} * {stride}" for _, stride in varying]
        template = " + ".join(parts + [str(start)] * (start != 0))
        indices = [index for index, _ in varying]
        return indices[0] if template == "{}" else self._variable(template, *indices)

    def _variable(self, template: str, *args: _Index, loop: list[str] | None = None) -> _Variable:
        """Assign an expression once: within its arguments' loop, or else before the loops."""
        expression = template.format(*map(_text, args))
        if expression not in self._variables:
            for arg in args:
                if isinstance(arg, _Variable) and arg.loop is not None:
                    loop = arg.loop
            variable = self._variables[expression] = _Variable(next(self._names), loop)
            (self.lines if loop is None else loop).append(f"{variable.name} = {expression}")
        return self._variables[expression]


def _expression(node: Node) -> str:
    if node.kind == "cast":
        return "{} != 0" if node.dtype == torch.bool else f"{{}}.to({_TYPES[node.dtype]})"
    name: str = node.detail
    slots = ["{}"] * len(node.args)
    return f"tl.{name}({', '.join(slots)})" if name.isalpha() else f" {name} ".join(slots)


def _ancestors(results: Sequence[Node]) -> list[Node]:
    found, waiting = set(results), list(results)
    while waiting:
        new = set(waiting.pop().args) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.serial)


def _around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _text(index: _Index) -> str:
    return str(index) if isinstance(index, int) else index.name


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]

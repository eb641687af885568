"""Reading a pickle of plain data.

`pickle.Unpickler` can be kept from running code, but not from taking gigabytes for one memo index
or hours to hash one nested key. This does neither.
"""

import pickletools
from collections.abc import Callable
from typing import Any

MOST_STEPS = 2_000_000  # A tensor takes about 40.
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINSTRING", "BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_pickle(data: bytes, find: Callable[[str, str], Any], load: Callable[[Any], Any]) -> Any:
    """`find` stands in for each name, and `load` for each persistent id. Keys must be text."""
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for step, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if step > MOST_STEPS:
            raise ValueError
        match name := opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                below.append(stack)
                stack = []
            case "TUPLE":
                items, stack = stack, below.pop()
                stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(_TUPLES[name])][::-1]))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "SETITEM" | "SETITEMS" | "APPEND" | "APPENDS":
                if name.endswith("S"):
                    items, stack = stack, below.pop()
                else:
                    items = [stack.pop() for _ in range(1 + (name == "SETITEM"))][::-1]
                _fill(stack[-1], items)
            case "GLOBAL":
                stack.append(find(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                inner, module = text(stack.pop()), text(stack.pop())
                stack.append(find(module, inner))
            case "REDUCE":
                arguments = stack.pop()
                stack[-1] = stack[-1](*arguments[:8])
            case "BINPERSID":
                stack[-1] = load(stack[-1])
            case "BUILD":  # torch notes its modules' versions there.
                stack.pop()
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name not in ("PROTO", "FRAME", "STOP"):
                stack.append(_CONSTANTS[name])
    return stack.pop()


def _fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        container.update(zip(map(text, items[::2]), items[1::2], strict=True))
    else:
        container.extend(items)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value.encode(errors="replace").decode()

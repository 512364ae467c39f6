"""A pickle interpreter that runs nothing: opcodes become inert records.

Overriding `find_class` on Python's own unpickler is not enough. Extension codes skip it, a few
bytes can make it allocate gigabytes, and hashing a hostile key can crash or hang the process.
"""

import codecs
from collections.abc import Callable
from struct import Struct
from struct import error as StructError
from typing import Any

from ckptscope.core.errors import DamageError, malformed, over_limit, truncated
from ckptscope.formats.pytorch import joblib
from ckptscope.formats.pytorch.records import DICT, SET, Blob, Global, Persistent, Record
from ckptscope.formats.pytorch.repeats import RepeatMatcher
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

_U16, _I32, _U32, _U64, _F64 = (Struct(code) for code in ("<H", "<i", "<I", "<Q", ">d"))
_U8 = Struct("B")
_LONGEST_TEXT = 16 << 10  # longer ones stay in the file
_LONGEST_BYTES = 64
_LONGEST_INTEGER = 1024
_LOOKAHEAD = 264  # an opcode, a length and up to 255 bytes
_MOST_BYTES = 1 << 30  # of opcodes, as against the blobs between them
_MOST_PENDING = 500_000  # writers hand over a thousand items at a time


class Pickle:
    """One pickle. After damage, `root` holds what had been built and `damage` says why.

    With `repeats`, a tensor like an earlier one is matched whole, several times as fast. Its inner
    parts then stay out of the memo, so a pickle that depends on them seems damaged.
    """

    def __init__(
        self, source: Source, start: int = 0, repeats: bool = False, is_inner: bool = False
    ) -> None:
        self.source = source
        self.globals: dict[str, Global] = {}
        self.calls: list[Record] = []
        self.persistent: list[Persistent] = []
        self.damage: DamageError | None = None
        self._start = start
        self._is_inner = is_inner
        self._skipped = 0
        self._cursor = Cursor(source, start)
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []  # the stacks beneath each mark
        self._memo: dict[int, Any] = {}
        self._repeats = RepeatMatcher(self._memo) if repeats else None
        try:
            self.root = self._run()
        except DamageError as error:
            self.damage = error
            self.root = self._salvage()
        self._memo.clear()

    @property
    def end(self) -> int:
        return self._cursor.position

    @property
    def opcode_bytes(self) -> int:
        return self.end - self._start - self._skipped

    def _run(self) -> Any:
        cursor = self._cursor
        try:
            while True:
                self._run_common_opcodes()
                pending = len(self._stack) + len(self._marks)
                if self.opcode_bytes > _MOST_BYTES or pending > _MOST_PENDING:
                    raise over_limit(self.source, "its pickle has too many opcodes")
                opcode = cursor.take(1)
                if opcode == b".":
                    return self._stack.pop()
                if opcode not in _OPCODES:
                    raise ValueError
                _OPCODES[opcode](self)
        except (IndexError, KeyError, TypeError, ValueError, AttributeError, StructError):
            where = f"at byte {cursor.position:,}"
            raise malformed(self.source, f"its pickle makes no sense {where}") from None

    def _run_common_opcodes(self) -> None:
        """The opcodes of a state dict, in one loop: a method call for each triples the time.

        It returns at any other opcode, and near the end of the buffer.
        """
        cursor, stack, marks, memo = self._cursor, self._stack, self._marks, self._memo
        at = cursor.fill(cursor.position, _LOOKAHEAD)
        data, u32 = cursor.buffer, _U32.unpack_from
        last = len(data) - _LOOKAHEAD
        repeats = self._repeats
        try:
            while at <= last:
                opcode = data[at]
                if opcode == 0x72:  # LONG_BINPUT
                    memo[u32(data, at + 1)[0]] = stack[-1]
                    at += 5
                elif opcode == 0x68:  # BINGET
                    stack.append(memo[data[at + 1]])
                    at += 2
                elif opcode == 0x4B:  # BININT1
                    stack.append(data[at + 1])
                    at += 2
                elif opcode == 0x28:  # MARK
                    if repeats and (end := repeats.take(data, at, stack)) > at:
                        at = end
                        continue
                    marks.append(stack)
                    stack = []
                    at += 1
                elif opcode == 0x74:  # TUPLE
                    marks[-1].append(tuple(stack))
                    stack = marks.pop()
                    at += 1
                elif opcode == 0x58 and (length := u32(data, at + 1)[0]) < 256:  # BINUNICODE
                    at += 5 + length
                    stack.append(data[at - length : at].decode("utf-8", "surrogatepass"))
                elif opcode == 0x52 and type(stack[-1]) is tuple:  # REDUCE
                    args = stack.pop()
                    stack[-1] = record = Record(stack[-1], args)
                    self.calls.append(record)
                    at += 1
                    if repeats:
                        repeats.offer(record, data, at)
                elif opcode == 0x86:  # TUPLE2
                    second = stack.pop()
                    stack[-1] = (stack[-1], second)
                    at += 1
                elif opcode == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                    at += 1
                elif opcode == 0x4D:  # BININT2
                    stack.append(data[at + 1] | data[at + 2] << 8)
                    at += 3
                elif opcode in _CONSTANTS:
                    stack.append(_CONSTANTS[opcode])
                    at += 1
                elif opcode == 0x51:  # BINPERSID
                    stack[-1] = reference = Persistent(stack[-1])
                    self.persistent.append(reference)
                    at += 1
                else:
                    return
        finally:
            self._stack = stack
            cursor.position = cursor.start + at

    def _salvage(self) -> Any:
        """Closes the containers that were open, keeping their finished entries."""
        unfinished: list[Any] = []
        for frame in (self._stack, *reversed(self._marks)):
            top = frame[-1] if frame else None
            if type(top) is Record and unfinished and not top.args:
                top.pairs = (top.pairs or []) + unfinished[: len(unfinished) & ~1]
            elif type(top) is list:
                top.extend(unfinished)
            elif unfinished and len(frame) >= 2 and type(frame[-1]) is Global:
                frame = frame[:-2]  # a key, and a call whose arguments were cut
            unfinished = frame
        root, *rest = unfinished or [None]
        if type(root) is Record and len(rest) >= 2:  # a lone entry has no mark before it
            root.pairs = (root.pairs or []) + rest[:2]
        return root

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _number(self, layout: Struct) -> Any:
        return self._cursor.unpack(layout)[0]

    def _line(self) -> str:
        return self._cursor.line().decode()

    def _decimal(self) -> int:
        line = self._cursor.line()
        if len(line) > _LONGEST_INTEGER:
            raise over_limit(self.source, f"an integer of {len(line):,} digits")
        return {b"00": False, b"01": True}.get(line, int(line.removesuffix(b"L")))

    def _memo_key(self) -> int:
        key = self._decimal()
        if not 0 <= key < 1 << 32:  # larger ones can be made to collide
            raise ValueError
        return key

    def _long(self, layout: Struct) -> int:
        length = self._number(layout)
        if length > _LONGEST_INTEGER:
            raise over_limit(self.source, f"an integer of {length:,} bytes")
        return int.from_bytes(self._cursor.take(length), "little", signed=True)

    def _counted(self, layout: Struct, is_text: bool) -> str | bytes | Blob:
        cursor, length = self._cursor, self._number(layout)
        if layout is _U8 or length <= (_LONGEST_TEXT if is_text else _LONGEST_BYTES):
            data = cursor.take(length)
            return data.decode("utf-8", "surrogatepass") if is_text else data
        if cursor.position + length > self.source.size:
            raise truncated(self.source, cursor.position + length, self.source.size)
        cursor.position += length
        self._skipped += length
        return Blob(self.source, cursor.position - length, length, is_text)

    def _quoted(self) -> bytes:
        return codecs.escape_decode(self._cursor.line()[1:-1], "replace")[0]

    def _global(self, module: str, name: str) -> Global:
        if type(module) is not str or type(name) is not str:
            raise TypeError
        named = Global(module, name)
        return self.globals.setdefault(named.qualified, named)

    def _call(self, callee: object, args: object, keywords: object = None) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError
        record = Record(callee, tuple(args))
        if type(keywords) is Record and keywords.pairs:
            record.state = keywords
        self.calls.append(record)
        self._push(record)

    def _call_marked(self) -> None:
        callee, *args = self._since_mark()
        self._call(callee, args)

    def _collect(self, kind: Global, items: list[Any]) -> None:
        self._push(Record(kind))
        (self._set_items if kind is DICT else self._append)(items)

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is list:
            target += items
        elif target.items is None:
            target.items = items
        else:
            target.items += items

    def _set_items(self, pairs: list[Any]) -> None:
        target = self._stack[-1]
        if len(pairs) % 2:
            raise ValueError
        if target.pairs is None:
            target.pairs = pairs
        else:
            target.pairs += pairs

    def _build(self) -> None:
        state = self._stack.pop()
        if type(self._stack[-1]) is Record:  # on a class, it would rewrite the class itself
            self._stack[-1].state = state
            if self._stack[-1].name.endswith(joblib.WRAPPER):
                self._take_joblib_array()

    def _take_joblib_array(self) -> None:
        """Turn the wrapper itself into the array, since the memo refers to it."""
        wrapper, start = self._stack[-1], self._cursor.position
        if joblib.is_pickled_apart(wrapper):
            array = self._inner_pickle()
        else:
            array = joblib.take_array(wrapper, self._cursor)
            self._skipped += self._cursor.position - start
        wrapper.callee, wrapper.args, wrapper.state = array.callee, array.args, array.state

    def _inner_pickle(self) -> Any:
        """Return the value of a whole pickle that starts here, and pass it."""
        if self._is_inner:
            raise ValueError
        inner = Pickle(self.source, self._cursor.position, is_inner=True)
        self.globals |= inner.globals
        self.calls += inner.calls
        self._skipped += inner._skipped
        if inner.damage:
            raise inner.damage
        self._cursor.position = inner.end
        return inner.root

    def _persistent(self, key: object) -> None:
        self._push(Persistent(key))
        self.persistent.append(self._stack[-1])

    def _remember(self, key: int) -> None:
        self._memo[key] = self._stack[-1]

    def _remember_next(self) -> None:
        if self._repeats:  # their slots are left out, so the count would differ from Python's
            raise ValueError
        self._remember(len(self._memo))

    def _extension(self, layout: Struct) -> None:
        self._push(self._global("copyreg", f"<extension code {self._number(layout)}>"))

    def _protocol(self) -> None:
        if self._number(_U8) > 5:
            raise ValueError


_CONSTANTS = {ord("N"): None, ord(")"): (), 0x88: True, 0x89: False}


def _pushing(make: Callable[[Pickle], Any]) -> Callable[[Pickle], None]:
    return lambda pickle: pickle._push(make(pickle))


_OPCODES: dict[bytes, Callable[[Pickle], Any]] = {
    b"\x80": Pickle._protocol,
    b"\x95": lambda p: p._number(_U64),  # FRAME
    b"(": Pickle._mark,
    b"0": lambda p: p._pop(1) if p._stack else p._since_mark(),  # POP
    b"1": Pickle._since_mark,  # POP_MARK
    b"2": _pushing(lambda p: p._stack[-1]),  # DUP
    # Numbers
    b"N": _pushing(lambda p: None),
    b"\x88": _pushing(lambda p: True),
    b"\x89": _pushing(lambda p: False),
    b"I": _pushing(Pickle._decimal),
    b"L": _pushing(Pickle._decimal),
    b"K": _pushing(lambda p: p._number(_U8)),
    b"M": _pushing(lambda p: p._number(_U16)),
    b"J": _pushing(lambda p: p._number(_I32)),
    b"\x8a": _pushing(lambda p: p._long(_U8)),
    b"\x8b": _pushing(lambda p: p._long(_U32)),
    b"F": _pushing(lambda p: float(p._line())),
    b"G": _pushing(lambda p: p._number(_F64)),
    # Text and bytes; Python 2's strings may be either, and stay bytes
    b"V": _pushing(lambda p: p._cursor.line().decode("raw-unicode-escape")),
    b"\x8c": _pushing(lambda p: p._counted(_U8, is_text=True)),
    b"X": _pushing(lambda p: p._counted(_U32, is_text=True)),
    b"\x8d": _pushing(lambda p: p._counted(_U64, is_text=True)),
    b"S": _pushing(Pickle._quoted),
    b"U": _pushing(lambda p: p._counted(_U8, is_text=False)),
    b"T": _pushing(lambda p: p._counted(_U32, is_text=False)),
    b"C": _pushing(lambda p: p._counted(_U8, is_text=False)),
    b"B": _pushing(lambda p: p._counted(_U32, is_text=False)),
    b"\x8e": _pushing(lambda p: p._counted(_U64, is_text=False)),
    b"\x96": _pushing(lambda p: p._counted(_U64, is_text=False)),  # BYTEARRAY8
    b"\x97": _pushing(lambda p: None),  # NEXT_BUFFER: the data is not in the file
    b"\x98": lambda p: None,  # READONLY_BUFFER
    # Containers
    b")": _pushing(lambda p: ()),
    b"\x85": _pushing(lambda p: tuple(p._pop(1))),
    b"\x86": _pushing(lambda p: tuple(p._pop(2))),
    b"\x87": _pushing(lambda p: tuple(p._pop(3))),
    b"t": _pushing(lambda p: tuple(p._since_mark())),
    b"]": _pushing(lambda p: []),
    b"l": _pushing(Pickle._since_mark),
    b"a": lambda p: p._append(p._pop(1)),
    b"e": lambda p: p._append(p._since_mark()),
    b"}": _pushing(lambda p: Record(DICT)),
    b"d": lambda p: p._collect(DICT, p._since_mark()),
    b"s": lambda p: p._set_items(p._pop(2)),
    b"u": lambda p: p._set_items(p._since_mark()),
    b"\x8f": _pushing(lambda p: Record(SET)),
    b"\x90": lambda p: p._append(p._since_mark()),  # ADDITEMS
    b"\x91": lambda p: p._collect(SET, p._since_mark()),  # FROZENSET
    # The memo
    b"p": lambda p: p._remember(p._memo_key()),
    b"q": lambda p: p._remember(p._number(_U8)),
    b"r": lambda p: p._remember(p._number(_U32)),
    b"\x94": Pickle._remember_next,
    b"g": _pushing(lambda p: p._memo[p._memo_key()]),
    b"h": _pushing(lambda p: p._memo[p._number(_U8)]),
    b"j": _pushing(lambda p: p._memo[p._number(_U32)]),
    # Names and calls
    b"c": _pushing(lambda p: p._global(p._line(), p._line())),
    b"\x93": _pushing(lambda p: p._global(*p._pop(2))),  # STACK_GLOBAL
    b"\x82": lambda p: p._extension(_U8),
    b"\x83": lambda p: p._extension(_U16),
    b"\x84": lambda p: p._extension(_U32),
    b"R": lambda p: p._call(*p._pop(2)),
    b"\x81": lambda p: p._call(*p._pop(2)),  # NEWOBJ
    b"\x92": lambda p: p._call(*p._pop(3)),  # NEWOBJ_EX
    b"i": lambda p: p._call(p._global(p._line(), p._line()), p._since_mark()),  # INST
    b"o": Pickle._call_marked,  # OBJ
    b"b": Pickle._build,
    b"P": lambda p: p._persistent(p._line()),
    b"Q": lambda p: p._persistent(*p._pop(1)),
}

"""Interprets a pickle without running anything: its opcodes build inert records.

Overriding `find_class` on Python's own unpickler is not enough. Extension codes skip it, a few
bytes can make it allocate gigabytes, and hashing a hostile key can crash or hang the process.
"""

import codecs
from collections.abc import Callable
from struct import Struct
from struct import error as StructError
from typing import Any

from ckptscope.core.errors import DamageError, malformed, over_limit
from ckptscope.formats.pytorch.arrays import JOBLIB_WRAPPER, is_pickled_apart, take_joblib_array
from ckptscope.formats.pytorch.records import DICT, SET, Blob, Global, Persistent, Record
from ckptscope.formats.pytorch.repeats import RepeatMatcher
from ckptscope.sources.base import Source
from ckptscope.sources.cursor import Cursor

_U8 = Struct("B")
_U16 = Struct("<H")
_I32 = Struct("<i")
_U32 = Struct("<I")
_U64 = Struct("<Q")
_F64 = Struct(">d")

_STOP = b"."
_NEWEST_PROTOCOL = 5
_CONSTANTS = {ord("N"): None, ord(")"): (), 0x88: True, 0x89: False}
_DECIMAL_BOOLEANS = {b"00": False, b"01": True}

_LONGEST_TEXT = 16 << 10  # longer ones stay in the file
_LONGEST_BYTES = 64
_LONGEST_INTEGER = 1024
_LOOKAHEAD = 264  # an opcode, a length and up to 255 bytes
_MOST_BYTES = 1 << 30  # of opcodes, not counting the blobs between them
_MOST_PENDING = 500_000  # writers hand over a thousand items at a time


class Pickle:
    """One pickle, interpreted as it is constructed.

    With `repeats`, a tensor like an earlier one is matched whole, several times as fast. Its inner
    parts then stay out of the memo, so a pickle that depends on them seems damaged.

    Attributes:
        source: What it lies in.
        root: Its value or, after damage, as much of that as had been built.
        damage: Why it could not be read to its end, if so.
        protocol: The one that it states; 0 if it states none.
        globals: Every class and function that it names.
        calls: Every call that it would make, whether or not the result is kept.
        persistent: Every reference to data outside it.
    """

    def __init__(
        self, source: Source, start: int = 0, repeats: bool = False, is_inner: bool = False
    ) -> None:
        self.source = source
        self.protocol = 0
        self.globals: dict[str, Global] = {}
        self.calls: list[Record] = []
        self.persistent: list[Persistent] = []
        self.damage: DamageError | None = None
        self._start = start
        self._is_inner = is_inner
        self._skipped = 0  # bytes of blobs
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
        """The position after the last opcode that was read."""
        return self._cursor.position

    @property
    def opcode_bytes(self) -> int:
        """Its size, without the blobs."""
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
                if opcode == _STOP:
                    return self._stack.pop()
                if opcode not in _OPCODES:
                    raise ValueError
                _OPCODES[opcode](self)
        except (IndexError, KeyError, TypeError, ValueError, AttributeError, StructError):
            where = f"at byte {cursor.position:,}"
            raise malformed(self.source, f"its pickle makes no sense {where}") from None

    def _run_common_opcodes(self) -> None:
        """Run the opcodes of a state dict in one loop: a method call for each triples the time.

        It returns at any other opcode, and near the end of the buffer.
        """
        cursor = self._cursor
        stack = self._stack
        marks = self._marks
        memo = self._memo
        at = cursor.fill(cursor.position, _LOOKAHEAD)
        data = cursor.buffer
        u32 = _U32.unpack_from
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
                    if repeats:
                        end = repeats.take(data, at, stack)
                        if end > at:
                            at = end
                            continue
                    marks.append(stack)
                    stack = []
                    at += 1
                elif opcode == 0x74:  # TUPLE
                    marks[-1].append(tuple(stack))
                    stack = marks.pop()
                    at += 1
                elif opcode == 0x58:  # BINUNICODE
                    length = u32(data, at + 1)[0]
                    if length > 255:
                        return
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
        """Close the containers that were open, keep their finished entries, and return the root."""
        unfinished: list[Any] = []
        for frame in (self._stack, *reversed(self._marks)):
            top = frame[-1] if frame else None
            if type(top) is Record and unfinished and not top.args:
                _add_whole_pairs(top, unfinished)
            elif type(top) is list:
                top.extend(unfinished)
            elif unfinished and len(frame) >= 2 and type(top) is Global:
                frame = frame[:-2]  # a key, and a call whose arguments were cut
            unfinished = frame
        if not unfinished:
            return None
        root, *rest = unfinished
        if type(root) is Record and len(rest) >= 2:  # a lone entry has no mark before it
            _add_whole_pairs(root, rest[:2])
        return root

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        """Remove the top values, and return them in the order in which they were pushed."""
        return [self._stack.pop() for _ in range(count)][::-1]

    def _discard(self) -> None:
        """Remove the top value or, where a mark is on top, that mark."""
        if self._stack:
            self._stack.pop()
        else:
            self._pop_marked()

    def _mark(self) -> None:
        self._marks.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Any]:
        """Remove the last mark, and return the values that were pushed after it."""
        items = self._stack
        self._stack = self._marks.pop()
        return items

    def _number(self, layout: Struct) -> Any:
        return self._cursor.unpack(layout)[0]

    def _line(self) -> str:
        return self._cursor.line().decode()

    def _decimal(self) -> int:
        line = self._cursor.line()
        if len(line) > _LONGEST_INTEGER:
            raise over_limit(self.source, f"an integer of {len(line):,} digits")
        if line in _DECIMAL_BOOLEANS:
            return _DECIMAL_BOOLEANS[line]
        return int(line.removesuffix(b"L"))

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

    def _text(self, layout: Struct) -> str | Blob:
        """Read text that follows its length, or skip it if it is long."""
        length = self._number(layout)
        if length > _LONGEST_TEXT:
            return self._blob(length, is_text=True)
        return self._cursor.take(length).decode("utf-8", "surrogatepass")

    def _bytes(self, layout: Struct) -> bytes | Blob:
        """Read bytes that follow their length, or skip them if they are long."""
        length = self._number(layout)
        if length > _LONGEST_BYTES and layout is not _U8:
            return self._blob(length, is_text=False)
        return self._cursor.take(length)

    def _blob(self, length: int, is_text: bool) -> Blob:
        start = self._cursor.position
        self._cursor.skip(length)
        self._skipped += length
        return Blob(self.source, start, length, is_text)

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
        callee, *args = self._pop_marked()
        self._call(callee, args)

    def _push_dict(self) -> None:
        pairs = self._pop_marked()
        self._push(Record(DICT))
        self._set_items(pairs)

    def _push_frozenset(self) -> None:
        items = self._pop_marked()
        self._push(Record(SET))
        self._append(items)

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
        target = self._stack[-1]
        if type(target) is not Record:  # on a class, it would rewrite the class itself
            return
        target.state = state
        if target.name.endswith(JOBLIB_WRAPPER):
            self._take_joblib_array(target)

    def _take_joblib_array(self, wrapper: Record) -> None:
        """Turn the wrapper itself into the array that follows it, since the memo refers to it."""
        if is_pickled_apart(wrapper):
            array = self._inner_pickle()
        else:
            start = self._cursor.position
            array = take_joblib_array(wrapper, self._cursor)
            self._skipped += self._cursor.position - start
        wrapper.callee = array.callee
        wrapper.args = array.args
        wrapper.state = array.state

    def _inner_pickle(self) -> Any:
        """Return the value of a whole pickle that starts here, and move past it."""
        if self._is_inner:
            raise ValueError
        inner = Pickle(self.source, self._cursor.position, is_inner=True)
        for name, named in inner.globals.items():
            self.globals.setdefault(name, named)
        self.calls += inner.calls
        self._skipped += inner._skipped
        if inner.damage:
            raise inner.damage
        self._cursor.position = inner.end
        return inner.root

    def _persistent(self, key: object) -> None:
        reference = Persistent(key)
        self.persistent.append(reference)
        self._push(reference)

    def _remember(self, key: int) -> None:
        self._memo[key] = self._stack[-1]

    def _remember_next(self) -> None:
        if self._repeats:  # their slots are left out, so the count would differ from Python's
            raise ValueError
        self._remember(len(self._memo))

    def _extension(self, layout: Struct) -> None:
        self._push(self._global("copyreg", f"<extension code {self._number(layout)}>"))

    def _protocol(self) -> None:
        self.protocol = self._number(_U8)
        if self.protocol > _NEWEST_PROTOCOL:
            raise ValueError


def _add_whole_pairs(record: Record, flat: list[Any]) -> None:
    """Set keys and values in a record, but for a last key that has lost its value."""
    whole = len(flat) - len(flat) % 2
    record.pairs = (record.pairs or []) + flat[:whole]


def _pushing(make: Callable[[Pickle], Any]) -> Callable[[Pickle], None]:
    """Return an opcode's handler that pushes what `make` gives."""

    def push(pickle: Pickle) -> None:
        value = make(pickle)  # which may replace the stack
        pickle._stack.append(value)

    return push


# Every opcode but STOP, with its name in `pickletools`.
_OPCODES: dict[bytes, Callable[[Pickle], Any]] = {
    b"\x80": Pickle._protocol,  # PROTO
    b"\x95": lambda p: p._number(_U64),  # FRAME
    b"(": Pickle._mark,  # MARK
    b"0": Pickle._discard,  # POP
    b"1": Pickle._pop_marked,  # POP_MARK
    b"2": _pushing(lambda p: p._stack[-1]),  # DUP
    # Numbers
    b"N": _pushing(lambda p: None),  # NONE
    b"\x88": _pushing(lambda p: True),  # NEWTRUE
    b"\x89": _pushing(lambda p: False),  # NEWFALSE
    b"I": _pushing(Pickle._decimal),  # INT
    b"L": _pushing(Pickle._decimal),  # LONG
    b"K": _pushing(lambda p: p._number(_U8)),  # BININT1
    b"M": _pushing(lambda p: p._number(_U16)),  # BININT2
    b"J": _pushing(lambda p: p._number(_I32)),  # BININT
    b"\x8a": _pushing(lambda p: p._long(_U8)),  # LONG1
    b"\x8b": _pushing(lambda p: p._long(_U32)),  # LONG4
    b"F": _pushing(lambda p: float(p._line())),  # FLOAT
    b"G": _pushing(lambda p: p._number(_F64)),  # BINFLOAT
    # Text and bytes; Python 2's strings may be either, and stay bytes
    b"V": _pushing(lambda p: p._cursor.line().decode("raw-unicode-escape")),  # UNICODE
    b"\x8c": _pushing(lambda p: p._text(_U8)),  # SHORT_BINUNICODE
    b"X": _pushing(lambda p: p._text(_U32)),  # BINUNICODE
    b"\x8d": _pushing(lambda p: p._text(_U64)),  # BINUNICODE8
    b"S": _pushing(Pickle._quoted),  # STRING
    b"U": _pushing(lambda p: p._bytes(_U8)),  # SHORT_BINSTRING
    b"T": _pushing(lambda p: p._bytes(_U32)),  # BINSTRING
    b"C": _pushing(lambda p: p._bytes(_U8)),  # SHORT_BINBYTES
    b"B": _pushing(lambda p: p._bytes(_U32)),  # BINBYTES
    b"\x8e": _pushing(lambda p: p._bytes(_U64)),  # BINBYTES8
    b"\x96": _pushing(lambda p: p._bytes(_U64)),  # BYTEARRAY8
    b"\x97": _pushing(lambda p: None),  # NEXT_BUFFER: the data is not in the file
    b"\x98": lambda p: None,  # READONLY_BUFFER
    # Containers
    b")": _pushing(lambda p: ()),  # EMPTY_TUPLE
    b"\x85": _pushing(lambda p: tuple(p._pop(1))),  # TUPLE1
    b"\x86": _pushing(lambda p: tuple(p._pop(2))),  # TUPLE2
    b"\x87": _pushing(lambda p: tuple(p._pop(3))),  # TUPLE3
    b"t": _pushing(lambda p: tuple(p._pop_marked())),  # TUPLE
    b"]": _pushing(lambda p: []),  # EMPTY_LIST
    b"l": _pushing(Pickle._pop_marked),  # LIST
    b"a": lambda p: p._append(p._pop(1)),  # APPEND
    b"e": lambda p: p._append(p._pop_marked()),  # APPENDS
    b"}": _pushing(lambda p: Record(DICT)),  # EMPTY_DICT
    b"d": Pickle._push_dict,  # DICT
    b"s": lambda p: p._set_items(p._pop(2)),  # SETITEM
    b"u": lambda p: p._set_items(p._pop_marked()),  # SETITEMS
    b"\x8f": _pushing(lambda p: Record(SET)),  # EMPTY_SET
    b"\x90": lambda p: p._append(p._pop_marked()),  # ADDITEMS
    b"\x91": Pickle._push_frozenset,  # FROZENSET
    # The memo
    b"p": lambda p: p._remember(p._memo_key()),  # PUT
    b"q": lambda p: p._remember(p._number(_U8)),  # BINPUT
    b"r": lambda p: p._remember(p._number(_U32)),  # LONG_BINPUT
    b"\x94": Pickle._remember_next,  # MEMOIZE
    b"g": _pushing(lambda p: p._memo[p._memo_key()]),  # GET
    b"h": _pushing(lambda p: p._memo[p._number(_U8)]),  # BINGET
    b"j": _pushing(lambda p: p._memo[p._number(_U32)]),  # LONG_BINGET
    # Names and calls
    b"c": _pushing(lambda p: p._global(p._line(), p._line())),  # GLOBAL
    b"\x93": _pushing(lambda p: p._global(*p._pop(2))),  # STACK_GLOBAL
    b"\x82": lambda p: p._extension(_U8),  # EXT1
    b"\x83": lambda p: p._extension(_U16),  # EXT2
    b"\x84": lambda p: p._extension(_U32),  # EXT4
    b"R": lambda p: p._call(*p._pop(2)),  # REDUCE
    b"\x81": lambda p: p._call(*p._pop(2)),  # NEWOBJ
    b"\x92": lambda p: p._call(*p._pop(3)),  # NEWOBJ_EX
    b"i": lambda p: p._call(p._global(p._line(), p._line()), p._pop_marked()),  # INST
    b"o": Pickle._call_marked,  # OBJ
    b"b": Pickle._build,  # BUILD
    b"P": lambda p: p._persistent(p._line()),  # PERSID
    b"Q": lambda p: p._persistent(*p._pop(1)),  # BINPERSID
}

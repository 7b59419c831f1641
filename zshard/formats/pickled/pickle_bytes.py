"""Taking one pickle's bytes from a file, with its lengths and memo indices checked.

Python's unpickler allocates whatever they ask for, so one damaged byte could take gigabytes.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from typing import IO

# The opcodes whose argument starts with its length, and how many bytes that takes.
_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_SIZES = {op.code.encode("latin1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
_COUNTED = {code: _WIDTHS[size] for code, size in _SIZES.items() if size in _WIDTHS}
_TWO_LINES = pickle.GLOBAL + pickle.INST


def _of_size(size: int) -> bytes:
    special = pickle.STOP + pickle.PUT + pickle.LONG_BINPUT + _TWO_LINES
    codes = (code for code in _SIZES if _SIZES[code] == size and code not in special)
    return b"[%b]" % re.escape(b"".join(codes))


# A run of opcodes that need no check. An index below 65,536 costs little.
_HARMLESS = re.compile(
    rb"(?:%b|%b..\0\0|%b[^\n]*\n|[%b][^\n]*\n[^\n]*\n)*+"
    % (
        b"|".join(_of_size(size) + b"." * size for size in (0, 1, 2, 4, 8)),
        pickle.LONG_BINPUT,
        _of_size(pickletools.UP_TO_NEWLINE),
        _TWO_LINES,
    ),
    re.DOTALL,
)
_PUT = re.compile(rb"%b([^\n]*)\n|%b(....)" % (pickle.PUT, pickle.LONG_BINPUT), re.DOTALL)


def next_pickle(file: IO[bytes]) -> bytes:
    """Leaves the file at the pickle's end. Raises UnpicklingError or ValueError."""
    start = file.tell()
    available = file.seek(0, io.SEEK_END) - start
    file.seek(start)
    data, at = b"", 0
    while True:
        at = _HARMLESS.match(data, at).end()  # type: ignore[union-attr]
        code = data[at : at + 1]
        if code == pickle.STOP:
            file.seek(start + at + 1)
            return data[: at + 1]
        if code and code not in _SIZES:
            raise pickle.UnpicklingError(f"invalid opcode {code!r}")
        if put := _PUT.match(data, at):
            index = int.from_bytes(put[2], "little") if put[2] else int(put[1])
            if index > at:  # each entry of the memo takes at least a byte to make
                raise pickle.UnpicklingError("impossible memo index")
            at = put.end()
            continue
        end = len(data) + 1  # the opcode goes on beyond what has been read
        if width := _COUNTED.get(code):
            end = at + 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        if end <= len(data):
            at = end
        elif end > available:
            raise pickle.UnpicklingError("it runs past the end of the file")
        else:
            data += file.read(min(max(end, 2 * len(data), 512), available) - len(data))

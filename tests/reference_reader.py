"""A reader written from docs/format.md alone. It imports nothing from zshard.

It reads dicts, lists and arrays, as raw elements, and leaves other tagged values as JSON.
"""

import hashlib
import itertools
import json
import math
import struct

import numpy as np
import xxhash
from google_crc32c import extend, value
from numcodecs import blosc

SIZES = {"bool": 1, "uint8": 1, "bfloat16": 2, "int16": 2, "float32": 4, "int64": 8}


def unsealed(data):
    assert struct.pack("<I", value(data[:-4])) == data[-4:]
    return data[:-4]


def document(file):
    body = json.loads(file.read_text())["attributes"]["zshard"]
    checksum = body.pop("checksum")
    assert body["version"] in (1, 2)
    assert (
        checksum == f"{value(json.dumps(body, sort_keys=True, separators=(',', ':')).encode()):08x}"
    )
    return body


def edges(form):
    """Each dim's chunk edges, as they are stored."""
    return [
        [chunks] * math.ceil(length / chunks)
        if isinstance(chunks, int)
        else [e for e, count in chunks for _ in range(count)]
        for length, chunks in zip(form["shape"], form["chunks"], strict=True)
    ]


def chunk_count(body, arrays):
    return sum(math.prod(map(len, edges(body["forms"][form]))) for _, form, _ in arrays)


class Reader:
    def __init__(self, root):
        self.root, self.manifest = root, document(root / "zarr.json")
        self.private = root / f"_zshard-{self.manifest['save_id']}"

    def tree(self):
        return self.value(self.manifest["tree"], self.manifest)

    def files(self):
        found = {name: (self.root / name).read_bytes() for name in self.manifest.get("files", {})}
        for name, data in found.items():
            assert self.manifest["files"][name] == [len(data), hashlib.sha256(data).hexdigest()]
        return found

    def value(self, node, body):
        if isinstance(node, list):
            return [self.value(member, body) for member in node]
        match node:
            case {"dict": flat}:
                return dict(zip(flat[::2], self.value(flat[1::2], body), strict=True))
            case {"array": number}:
                return self.array(body, number)
            case {"large": [number, rank]}:
                return self.aside(number, rank)
            case {"per_rank": [number, runs]}:
                return {rank: self.aside(number, rank) for run in runs for rank in range(*run)}
        return node

    def aside(self, number, rank):
        body = document(self.private / f"rank.{rank}/zarr.json")
        return self.value(body["values"][str(number)], body)

    def array(self, body, index):
        folder, form, _ = body["arrays"][index]
        form, number = body["forms"][form], chunk_count(body, body["arrays"][:index])
        dtype, grid = np.dtype(f"V{SIZES[form['dtype']]}"), edges(form)
        padded = np.zeros([sum(along) for along in grid], dtype)
        origins = {at: (save_id, first) for at, save_id, first in body.get("reused", [])}
        save_id, first = origins.get(index, (self.manifest["save_id"], number))
        total, whole = 0, padded[(*map(slice, form["shape"]), ...)]
        for n, position in enumerate(itertools.product(*(range(len(along)) for along in grid))):
            box = [
                slice(sum(along[:n]), sum(along[: n + 1]))
                for along, n in zip(grid, position, strict=True)
            ]
            scope = body.get("rank", -1) + 1
            data = self.stored(body, folder, form, position, number + n)
            self.chunk(data, form, (save_id, scope, first + n), padded[(*box, ...)])
            total += xxhash.xxh3_128_intdigest(whole[(*box, ...)].tobytes(), seed=n)
        if "hashes" in body and body["hashes"][index]:
            assert body["hashes"][index] == f"{total % 2**128:032x}"
        return whole

    def stored(self, body, folder, form, position, number):
        if self.manifest["layout"] == "plain":
            name = ".".join(["c", *map(str, position)])
            names = [name, f"{name}.sum"] if form["tile"] is None else [name]
            return b"".join((self.root / folder / each).read_bytes() for each in names)
        table = (
            bytes.fromhex(body["table"])
            if "rank" in body
            else (self.private / "table").read_bytes()
        )
        entry = table[28 * number :][:28]
        pack, offset, size = struct.unpack("<QQQ", unsealed(entry))
        return (self.private / f"pack.{pack:016x}").read_bytes()[offset : offset + size]

    def chunk(self, data, form, identity, out):
        tile = out.shape if form["tile"] is None else form["tile"]
        corners = list(
            itertools.product(*(range(0, n, edge) for n, edge in zip(out.shape, tile, strict=True)))
        )
        size = math.prod(tile) * out.itemsize
        index, blocks = [(0, size + 4)], math.ceil(size / form["block"])
        if form["tile"] is not None:
            data, sealed = data[: -16 * len(corners) - 4], data[-16 * len(corners) - 4 :]
            index = struct.iter_unpack("<QQ", unsealed(sealed))
        layout = struct.Struct(f"<{len(corners) * blocks}I16sIQI")
        *sums, save_id, its_scope, its_number, block = layout.unpack(
            unsealed(data[-layout.size - 4 :])
        )
        assert (save_id.hex(), its_scope, its_number, block) == (*identity, form["block"])
        for n, (corner, (offset, length)) in enumerate(zip(corners, index, strict=True)):
            if offset == 2**64 - 1:
                continue
            stored = unsealed(data[offset : offset + length])
            pieces = (
                [stored]
                if form["compression"]
                else [stored[at : at + block] for at in range(0, size, block)]
            )
            assert (
                list(itertools.accumulate(pieces, extend, initial=0))[1:]
                == sums[n * blocks :][:blocks]
            )
            elements = np.frombuffer(
                blosc.decompress(stored) if form["compression"] else stored, out.dtype
            )
            out[(*(slice(at, at + edge) for at, edge in zip(corner, tile, strict=True)), ...)] = (
                elements.reshape(tile)
            )

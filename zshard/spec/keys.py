"""Where things lie in a checkpoint, and names made safe for Zarr, file systems and stores."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from operator import lt
from urllib.parse import quote, unquote

from zshard.geometry.box import Shape
from zshard.geometry.grid import Grid
from zshard.tree.trees import Path

METADATA = "zarr.json"
FOOTER_SUFFIX = ".sum"
KEY_BYTES = 700  # S3 allows 1,024, the user's prefix included

_PRIVATE = "_zshard-"
_LEVEL_BYTES = 200
_SAFE_LEVEL = r"(?!\.+(?:/|\Z))[A-Za-z0-9_.%~=,@-]{1,255}"
_SAFE_KEY = re.compile(f"{_SAFE_LEVEL}(?:/{_SAFE_LEVEL})*+")
_RESERVED = re.compile(r"__|_zshard|zarr\.json\Z", re.IGNORECASE)


def chunk_key(folder: str, position: Shape) -> str:
    return ".".join([f"{folder}/c", *map(str, position)])


def chunk_position(name: str, grid: Grid) -> Shape | None:
    """The chunk of this grid that a file's name stands for, if any."""
    if not re.fullmatch(r"c(\.(0|[1-9][0-9]{0,18}))*", name):
        return None
    position = tuple(map(int, name.split(".")[1:]))
    inside = len(position) == len(grid.counts) and all(map(lt, position, grid.counts))
    return position if inside else None


def private_folder(save_id: str) -> str:
    """The group for what is not a shared array: packs, their table, and each rank's values."""
    return _PRIVATE + save_id


def rank_folder(save_id: str, rank: int) -> str:
    return f"{private_folder(save_id)}/rank.{rank}"


def pack_key(save_id: str, pack: int) -> str:
    return f"{private_folder(save_id)}/pack.{pack:016x}"


def table_key(save_id: str) -> str:
    return f"{private_folder(save_id)}/table"


def display_name(folder: str) -> str:
    """The name of the array in a folder, for messages."""
    return unquote(folder.rpartition("/")[2] if folder.startswith(_PRIVATE) else folder)


def ancestors(folders: Iterable[str]) -> list[str]:
    """The folders above any of these, each before those below it."""
    found: dict[str, None] = {}
    for parent in dict.fromkeys(folder.rpartition("/")[0] for folder in folders):
        found |= dict.fromkeys(accumulate(parent.split("/"), "{}/{}".format) if parent else ())
    return list(found)


def is_safe(folder: str) -> bool:
    """Whether a stored key stays inside its checkpoint."""
    return _SAFE_KEY.fullmatch(folder) is not None


@lru_cache(maxsize=256)  # `Folders.array` escapes each level twice
def escape(level: str) -> str:
    text = quote(level, safe="=,@", errors="surrogatepass").replace("~", "%7E") or "%"
    if _RESERVED.match(text):
        text = f"%{ord(text[0]):02X}{text[1:]}"
    if text.endswith("."):
        text = text[:-1] + "%2E"
    if len(text) > _LEVEL_BYTES:
        text = f"{text[: _LEVEL_BYTES - 20]}~{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return text


class Folders:
    """Gives each path of a tree a folder that is distinct even where case is ignored."""

    def __init__(self, root: str = "") -> None:
        self._root = root and root + "/"
        self._groups: dict[Path, str] = {(): self._root}
        self._taken: set[str] = set()

    def array(self, path: Path) -> str:
        if sum(len(escape(str(key))) + 1 for key in path) > KEY_BYTES or not path:
            return self._claim(self._root, "/".join(map(str, path)))
        return self._claim(self._group(path[:-1]), path[-1])

    def _group(self, path: Path) -> str:
        if path not in self._groups:
            self._groups[path] = self._claim(self._group(path[:-1]), path[-1]) + "/"
        return self._groups[path]

    def _claim(self, parent: str, key: object) -> str:
        folder = first = parent + escape(str(key))
        count = 1
        while folder.lower() in self._taken:
            count += 1
            folder = f"{first}~{count}"
        self._taken.add(folder.lower())
        return folder

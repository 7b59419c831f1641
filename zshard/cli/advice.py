"""The library's messages give advice for Python. This rewords it for one command.

Messages quote names, paths and whatever else a user wrote, and nothing in quotes is changed.
"""

import ast
import re
from collections.abc import Callable, Collection

_FLAGS = {
    "client": "--scheduler",
    "compression": "--compression",
    "dst_storage_options": "--dst-storage-option",
    "dtype": "--dtype",
    "exclude": "--exclude",
    "files": "--file",
    "keep_best": "--keep-best",
    "keep_every": "--keep-every",
    "keep_last": "--keep-last",
    "layout": "--layout",
    "max_shard_size": "--max-shard-size",
    "metric": "--metric",
    "mode": "--mode",
    "overwrite": "--overwrite",
    "rank": "--rank",
    "rename": "--rename",
    "select": "--select",
    "storage_options": "--storage-option",
    "weights": "--weights",
}
LOAD_THE_REST = ", or load the rest with select="
# Where the command has another way to the same end, and not just another spelling.
PHRASES = {
    "open it again": "run the command again",
    LOAD_THE_REST: ", or copy what is sound with 'zshard salvage'",
    "out with select=": "out with exclude=",
    "leave entries out, use select=": "leave entries out, use exclude=",
    ", and choose parts with select=": "; choose parts with select=",
    "use reshard with select=": "use 'zshard reshard'",
    "zshard.reshard writes": "'zshard reshard' writes",
    ", or use zshard.CheckpointManager": "; 'zshard ls' lists them",
    "pass zshard.open(path).files": "name each of them",
    "give zshard.open(path).dequantize(": "use Python, and give zshard.open(path).dequantize(",
    "zshard.open(path).tree has": "In Python, zshard.open(path).tree has",
    "give zshard.open(path).assign({name: None})": "use exclude=",
    "give ckpt.assign({name: ckpt[name].astype(dtype)})": "use 'zshard reshard' first",
    "Fused needs the size of each part, as in Fused('tp', [4096, 1024, 1024])": (
        '"sizes" is a list with the size of each part, such as [4096, 1024, 1024]'
    ),
    "storage_options={'skip_signature': True}": "storage_options='skip_signature=true'",
    "pass credentials as storage_options={": "in Python, pass credentials as storage_options={",
    "storage_options for": "the storage options for",
}

_TEXT = r"""(?<!\w)(?:'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")"""
_BREAK = r"; |\. |, or "
_CLAUSE = re.compile(rf"(?:{_BREAK})?(?:{_TEXT}|(?!{_BREAK}).)*", re.DOTALL)
_PHRASE = "|".join(map(re.escape, PHRASES))
_KEYWORD = (
    rf"(?<![^ ])(?P<keyword>{'|'.join(_FLAGS)})="
    rf"(?:True|(?P<value>{_TEXT})|\{{(?P<old>{_TEXT}): (?P<new>{_TEXT})\}}|(?![^ ,.;:]))"
)


def for_command(message: str, flags: Collection[str]) -> str:
    """Turn keywords into these flags. Advice that needs any other flag is left out."""

    def has_flag(match: re.Match[str]) -> bool:
        return _FLAGS[match["keyword"]] in flags

    def can_follow(clause: str) -> bool:
        found = re.finditer(f"{_TEXT}|{_KEYWORD}", clause)
        return all(has_flag(match) for match in found if match["keyword"])

    message = _outside_quotes(_PHRASE, lambda match: PHRASES[match[0]], message)
    fault, *advice = _CLAUSE.findall(message)
    message = "".join([fault, *filter(can_follow, advice)])
    return _outside_quotes(_KEYWORD, lambda m: _as_flag(m) if has_flag(m) else m[0], message)


def _outside_quotes(pattern: str, replace: Callable[[re.Match[str]], str], text: str) -> str:
    either = f"(?P<quoted>{_TEXT})|{pattern}"
    return re.sub(either, lambda match: match["quoted"] or replace(match), text)


def _as_flag(match: re.Match[str]) -> str:
    flag = _FLAGS[match["keyword"]]
    parts = [ast.literal_eval(part) for part in match.group("value", "old", "new") if part]
    return f"{flag} {for_shell('='.join(parts))}" if parts else flag


def for_shell(word: str) -> str:
    """Unlike `shlex.quote` it always quotes, and unlike `repr` it leaves a shell nothing to run."""
    return "'" + word.replace("'", "'\\''") + "'"

"""What DCP asks of a reader and a writer alike."""

from zshard.errors import UnsupportedValueError
from zshard.storage.locate import Location, StorageOptions, locate


class Located:
    def __init__(self, path: Location, storage_options: StorageOptions) -> None:
        self._storage_options = storage_options
        self._store = locate(path, storage_options)

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            self._store = locate(checkpoint_id, self._storage_options)

    @property
    def checkpoint_id(self) -> str:
        return self._store.url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        try:
            return bool(locate(checkpoint_id))
        except UnsupportedValueError:
            return False

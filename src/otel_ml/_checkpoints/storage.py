"""Opening the storage that a checkpoint address names."""

from pathlib import Path

from otel_ml._base.errors import ConfigError
from otel_ml._storage import address
from otel_ml._storage.aws import AwsError
from otel_ml._storage.folder import FolderStorage
from otel_ml._storage.interface import Storage
from otel_ml._storage.s3 import S3Storage

TIMEOUT_S = 30.0
PATIENCE_S = 60.0


def open_storage(uri: str) -> Storage:
    """Raises ConfigError. Does no I/O."""
    if address.is_s3(uri):
        return S3Storage(
            address.parse_s3(uri),
            "Keeping checkpoints in S3",
            patience_s=PATIENCE_S,
            timeout_s=TIMEOUT_S,
        )
    return FolderStorage(Path(uri))


def prepare_storage(storage: Storage) -> None:
    """Raise ConfigError if it cannot work as it is set up."""
    try:
        storage.prepare()
    except AwsError as error:
        raise ConfigError(f"Cannot keep checkpoints in {storage.uri}: {error}") from error
    except OSError as error:
        raise ConfigError(
            f"Cannot keep checkpoints in {storage.uri}: {error.strerror}. "
            "Give a folder that you can write to."
        ) from error

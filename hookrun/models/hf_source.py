"""The transformers library, and the folders and repositories that it loads from."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookrun.errors import BadInput
from hookrun.models import downloads

try:
    import transformers
except ModuleNotFoundError as error:
    raise BadInput("model=hf needs the transformers library. In hookrun's folder: pip install '.[hf]'") from error

__all__ = ["Source", "quiet", "transformers"]


@dataclass
class Source:
    """A folder, or a repository on the Hub that is asked only for what the cache lacks."""

    name: str
    seconds: float | None  # None: never go online
    revision: str | None = None
    trust_remote_code: bool = False

    def load(self, loader: Callable[..., Any], **options: Any) -> Any:
        options |= {"revision": self.revision or "main", "trust_remote_code": self.trust_remote_code}
        try:
            return loader(self.name, local_files_only=True, **options)
        except Exception as error:
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise BadInput(
                    f"{self.name} comes with code of its own. Read it, then allow it with model.trust_remote_code=true."
                ) from error
            if self.seconds is None or Path(self.name).is_dir():
                if isinstance(error, OSError):
                    raise downloads.Unavailable(" ".join(str(error).split())[:200].rstrip(".")) from error
                raise
        downloads.reach_hub(self.name, self.seconds, self.revision)
        try:
            return loader(self.name, **options)
        except OSError as error:
            raise downloads.Unavailable(f"the download {downloads.describe(error.__cause__ or error)}") from error
        except ValueError:
            return Source(self.name, None, self.revision, self.trust_remote_code).load(loader, **options)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' loading report: what matters in it becomes an error here."""
    logger = logging.getLogger("transformers")
    level, bars = logger.level, transformers.logging.is_progress_bar_enabled()
    logger.setLevel(logging.CRITICAL)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logger.setLevel(level)
        if bars:
            transformers.logging.enable_progress_bar()  # type: ignore[no-untyped-call]

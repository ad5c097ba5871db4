"""`hookrun.capture`: the same probes and the same diagnosis, around the user's own calls to the model."""

from hookrun.live.session import capture

__all__ = ["capture"]

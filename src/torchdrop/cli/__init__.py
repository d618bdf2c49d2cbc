"""The ``torchdrop`` command. Heavy imports wait inside the commands, so that help is instant."""

from torchdrop.cli.app import main

__all__ = ["main"]

"""Turning production transcripts into cassettes and traces."""

from sandbox._transcripts.importing import import_transcripts
from sandbox._transcripts.playing import Settings

__all__ = ["Settings", "import_transcripts"]

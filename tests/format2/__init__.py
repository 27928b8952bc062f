"""What users stored with the second release, which every later one must open."""

from pathlib import Path

FILES = Path(__file__).parent / "files"

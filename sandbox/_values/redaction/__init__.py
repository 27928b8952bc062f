"""Swapping secrets for placeholders before anything is keyed, written or shown."""

from sandbox._values.redaction.placeholders import find_placeholder, without_suffixes
from sandbox._values.redaction.redactor import Redactor
from sandbox._values.redaction.rules import Pseudonym, Rule, Secret

__all__ = ["Pseudonym", "Redactor", "Rule", "Secret", "find_placeholder", "without_suffixes"]

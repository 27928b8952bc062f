"""Swapping secrets for placeholders before anything is keyed, written or shown."""

from sandbox._redaction.labels import answer, given_by
from sandbox._redaction.placeholders import find_placeholder, without_suffixes
from sandbox._redaction.redactor import Redactor, is_credential
from sandbox._redaction.rules import Pseudonym, Rule, Secret

__all__ = [
    "Pseudonym",
    "Redactor",
    "Rule",
    "Secret",
    "answer",
    "find_placeholder",
    "given_by",
    "is_credential",
    "without_suffixes",
]

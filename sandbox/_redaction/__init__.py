"""Swapping secrets for placeholders before anything is keyed, written or shown."""

from sandbox._redaction.labels import answer, gives_token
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
    "gives_token",
    "is_credential",
    "without_suffixes",
]

"""Swapping secrets for placeholders before anything is keyed, written or shown."""

from sandbox._redaction.labels import answer as answer
from sandbox._redaction.names import given_by as given_by
from sandbox._redaction.placeholders import find_placeholder as find_placeholder
from sandbox._redaction.placeholders import without_suffixes as without_suffixes
from sandbox._redaction.redactor import Redactor as Redactor
from sandbox._redaction.rules import Pseudonym as Pseudonym
from sandbox._redaction.rules import Rule as Rule
from sandbox._redaction.rules import Secret as Secret
from sandbox._redaction.scrub import is_credential as is_credential

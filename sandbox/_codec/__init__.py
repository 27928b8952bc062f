"""Turn values into JSON trees and back, in type, value and key order.

A tree is plain JSON in which an object with a single key that starts with "!" is a tagged value.
docs/cassette-format.md lists the tags. Importing a module of tags defines them.
"""

from sandbox._codec import errors, frames, libraries, records, stdlib  # noqa: F401
from sandbox._codec.keys import call_key, key
from sandbox._codec.stored import Codec, Coder
from sandbox._codec.tree import MAX_DEPTH, MAX_JSON_DEPTH, plain_json

__all__ = ["MAX_DEPTH", "MAX_JSON_DEPTH", "Codec", "Coder", "call_key", "key", "plain_json"]

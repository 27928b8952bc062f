"""Turn values into JSON trees and back, in type, value and key order.

A tree is plain JSON in which an object with a single key that starts with "!" is a tagged value.
docs/values.md lists the tags.
"""

from sandbox._codec.stored import Codec, Coder, call_key, key, plain_json
from sandbox._codec.tree import MAX_DEPTH, MAX_JSON_DEPTH

__all__ = ["MAX_DEPTH", "MAX_JSON_DEPTH", "Codec", "Coder", "call_key", "key", "plain_json"]

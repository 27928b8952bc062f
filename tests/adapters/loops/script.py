"""What the frameworks' loops have in common. Each runs a real agent on a scripted model.

A loop module has `make(function)`, which gives the framework's tool, and
`run(tools, calls, user=..., asynchronous=...)`, which gives a `Seen`.
"""

import uuid
from dataclasses import dataclass, field


@dataclass
class Seen:
    """What the model was sent: the tools' schemas, and each reply as `(text, is_failure)`."""

    schemas: object = None
    replies: list = field(default_factory=list)

    @property
    def texts(self):
        return [text for text, _ in self.replies]


def new_id():
    """A real model makes up new ids on every run."""
    return f"call_{uuid.uuid4().hex}"

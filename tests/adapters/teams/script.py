"""What the teams have in common. Each has an agent in front, one that it asks and one that is next.

A run's script says which calls each of them makes, and gathers the replies that they get.
"""

from contextvars import ContextVar

from tests.adapters.loops.script import new_id

_script = ContextVar("script")


def begin(front=(), asked=(), next=(), *, ask, hand_over):
    turns = [*front, *([ask] if asked else []), *([hand_over] if next else [])]
    steering = ask, hand_over
    _script.set(({"front": turns, "asked": [*asked], "next": [*next]}, steering, {}, seen := []))
    return seen


def turn(agent, reply_to):
    """The agent's next call as `(name, args, id)`, or `None`. `reply_to(id)` finds a reply."""
    turns, steering, waiting, seen = _script.get()
    if call_id := waiting.pop(agent, None):
        seen.append(str(reply_to(call_id)))
    if not turns[agent]:
        return None
    call, call_id = turns[agent].pop(0), new_id()
    waiting[agent] = None if call in steering else call_id
    return *call, call_id

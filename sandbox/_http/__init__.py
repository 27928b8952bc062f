"""`http=True`: the model's own traffic, in a file beside the cassette."""

from sandbox._http.recorder import HttpRecorder

__all__ = ["HttpRecorder"]

"""Every built-in tag of format 1, by name and by class."""

from functools import lru_cache

from sandbox._codec import _exceptions, _mongo, _pydantic, _records, _stdlib, _times
from sandbox._codec._classes import label_of
from sandbox._codec._tag import ClassTag, Tag

CUSTOM = "!custom"  # written for a user's Codec

_TAGS: tuple[Tag | ClassTag, ...] = (
    *_stdlib.TAGS,
    *_times.TAGS,
    *_mongo.TAGS,
    *_pydantic.TAGS,
    *_exceptions.TAGS,
    *_records.TAGS,
)
BY_NAME = {tag.name: tag for tag in _TAGS}
_BY_LABEL = {label: tag for tag in _TAGS if isinstance(tag, Tag) for label in tag.types.split()}
_CLASS_TAGS = [tag for tag in _TAGS if isinstance(tag, ClassTag)]


@lru_cache(maxsize=1024)
def tag_for(cls: type) -> Tag | ClassTag | None:
    """The one tag that stores exactly this class, if any does."""
    return _BY_LABEL.get(label_of(cls)) or next((t for t in _CLASS_TAGS if t.fits(cls)), None)

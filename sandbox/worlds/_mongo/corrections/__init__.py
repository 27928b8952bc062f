"""Every correction to mongomock.

mongomock gets only the constructs, and the kinds of value, on which it agrees with MongoDB. Where
it is wrong about something that everyday queries need, the correction is here. All else raises
`Refused`, and before any document is read, so that an empty collection can't hide it.

Nothing here patches mongomock, and nothing changes a document that it is given.
"""

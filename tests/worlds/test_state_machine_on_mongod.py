from functools import partial

import pytest

from tests.core.test_state_machine import MongoShelf, check_against_bare_tools


@pytest.mark.filterwarnings("ignore:Tools were wrapped")
def test_every_answer_and_end_state_equals_the_bare_tools_on_a_real_server(mongo_uri):
    check_against_bare_tools(partial(MongoShelf, uri=mongo_uri), examples=3)

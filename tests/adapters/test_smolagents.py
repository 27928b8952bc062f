from typing import ClassVar

import pytest

from sandbox import Sandbox, SandboxError, faults
from tests.adapters.loops.smolagents import run, run_code

# isort: split
from smolagents import Tool


class Translator(Tool):
    name = "translate"
    description = "Translate a word."
    inputs: ClassVar = {
        "word": {"type": "string", "description": "The word."},
        "to": {"type": "string", "description": "The language.", "nullable": True},
    }
    output_type = "string"

    def setup(self):
        self.words = {("cat", "fr"): "chat"}
        super().setup()

    def forward(self, word, to="fr"):
        return self.words[word, to]


def test_setup_runs_only_for_a_real_call(cassette):
    for mode in "record", "replay":
        translator = Translator()
        with Sandbox(cassette, mode=mode) as box:
            wrapped = box.wrap(translator)
            assert run([wrapped], [("translate", {"word": "cat"})]).texts == ["chat"]
        assert (type(wrapped), translator.is_initialized) == (Translator, mode == "record")


def test_every_way_to_pass_the_arguments_is_the_same_call(cassette):
    with Sandbox(cassette, mode="record") as box:
        box.wrap(Translator(), writes=[])("cat")
    lines = ["translate('cat', 'fr')", "translate(word='cat')", "translate({'word': 'cat'})"]
    with Sandbox(cassette) as box:
        assert run_code([box.wrap(Translator())], lines).texts == ["chat"] * 3


@pytest.mark.filterwarnings("ignore:Tools were wrapped")
def test_an_argument_given_twice_is_not_served(cassette):
    with Sandbox(cassette, mode="record") as box:
        box.wrap(Translator())("cat")
    with Sandbox(cassette) as box, pytest.raises(TypeError, match="multiple values"):
        box.wrap(Translator())("dog", word="cat")


def test_empty_takes_its_shape_from_the_output_type():
    with Sandbox() as box:
        box.inject("translate", faults.empty())
        assert box.wrap(Translator())("cat") == ""


def test_a_wrapped_tool_is_not_shipped_to_run_elsewhere():
    with Sandbox() as box, pytest.raises(SandboxError, match="remote executor"):
        box.wrap(Translator()).to_dict()


def test_a_class_that_goes_around_forward_is_refused():
    class Detour(Translator):
        def __call__(self, word, **options):
            return "chat"

    with Sandbox() as box, pytest.raises(SandboxError, match=r"Detour replaces __call__\(\)"):
        box.wrap(Detour())

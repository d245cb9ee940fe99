import pytest

from tests import tiny


@pytest.fixture(scope="module")
def switched(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("switched"))
    return tiny.write_tokenizer(folder, template="<s>{{ messages[0].content }}{{ mood }}")


@pytest.mark.slow
def test_generate_gives_the_template_its_options(command, switched):
    def answer(*arguments):
        return command("generate", switched, *arguments, "--max-new-tokens", 6).out

    assert answer("hi", "--chat-template-kwargs", '{"mood": "007"}') == answer("hi007", "--raw") != answer("hi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mood=calm"], "is not valid JSON"),
        (["[1]"], "is not a JSON object"),
        (['{"mode": 1}'], "does not read mode"),
        (['{"mood": 1}', "--raw"], "has no effect"),
    ],
)
def test_options_that_cannot_apply_are_refused(command, switched, arguments, message):
    assert message in command("generate", switched, "hi", "--chat-template-kwargs", *arguments, status=2).err

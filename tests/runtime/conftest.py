import pytest


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """A model's folder for the scripted engine: a config, a tokenizer and a template. Copy it to change it."""
    from tests.runtime import scripted

    return scripted.text_model(tmp_path_factory.mktemp("text_model"))

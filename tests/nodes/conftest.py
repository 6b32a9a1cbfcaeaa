import pytest
from support.templates import Editor


@pytest.fixture(scope="module")
def editor(server, page):
    server.run_node("ProbeWriteTemplateModels")
    page.evaluate("app.refreshComboInNodes()")
    return Editor(server, page)

import pytest


@pytest.fixture
def folder(shared_folder, request):
    """One for each test and layout, which all ranks see."""
    return shared_folder / request.node.name

import pytest
from support.factories import generate_reviews
from support.serving import BlockingPipeline, create_pipeline, serve_in_thread, start_fork_server

from modeling_hhrrs import ReviewTable


@pytest.fixture(scope="package")
def pipeline(trained):
    return create_pipeline(trained, ReviewTable(generate_reviews(60)))


@pytest.fixture(scope="package")
def client(pipeline):
    with serve_in_thread(pipeline) as client:
        yield client


@pytest.fixture(scope="package")
def start_server():
    with start_fork_server() as start_server:
        yield start_server


@pytest.fixture
def blocking_pipeline(pipeline):
    blocking_pipeline = BlockingPipeline(pipeline)
    yield blocking_pipeline
    blocking_pipeline.released.set()

from tests.exactness.conftest import one_thread  # noqa: F401

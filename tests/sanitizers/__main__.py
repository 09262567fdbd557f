"""`python -m tests.sanitizers LIBRARY ARGUMENTS` runs pytest with LIBRARY in place of `offload._native`."""

import importlib.util
import sys

import pytest

library, *arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location("offload._native", library)
assert spec.name not in sys.modules, "the ordinary build would be tested"
sys.modules[spec.name] = extension = importlib.util.module_from_spec(spec)
spec.loader.exec_module(extension)
sys.exit(pytest.main(arguments))

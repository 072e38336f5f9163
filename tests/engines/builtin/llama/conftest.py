"""The tests of a running llama.cpp are slow ones, because installing it takes a compiler."""

from importlib.util import find_spec

if not find_spec("llama_cpp"):
    collect_ignore = ["test_runner.py", "test_served.py", "test_weights.py"]

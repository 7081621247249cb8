"""The entry point, and the way from the flag to the backend."""

import pickle
import subprocess
import sys
import types

import pytest

import jaxflash_vllm
from tests.vllm import prepared  # noqa: F401

# isort: split
from vllm.config import AttentionConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends import registry

from torch_bridge._adapters.vllm.backend import Backend

pytestmark = pytest.mark.slow


def test_the_flag_names_the_backend():
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    named = parser.parse_args(["--attention-backend", "JAXFLASH"]).attention_backend
    assert AttentionConfig(backend=named).backend.get_class() is Backend


def test_it_may_be_loaded_again():
    assert jaxflash_vllm.register() is jaxflash_vllm.register() is registry.AttentionBackendEnum.JAXFLASH


def test_a_spawned_process_unpickles_the_choice_and_imports_no_jax():
    program = """
import pickle, sys
assert pickle.load(sys.stdin.buffer).name == "JAXFLASH"
assert not {"jax", "jaxflash", "torch_bridge"} & sys.modules.keys()
"""
    choice = pickle.dumps(AttentionConfig(backend="JAXFLASH").backend)
    subprocess.run([sys.executable, "-c", program], input=choice, check=True)


@pytest.mark.parametrize("older", [None, types.SimpleNamespace(AttentionBackendEnum=object)])
def test_it_leaves_an_older_vllm_alone(older, monkeypatch):
    monkeypatch.setitem(sys.modules, registry.__name__, older)
    assert jaxflash_vllm.register() is None

"""PaddleFormers loads the `hf` exports. It needs another transformers, so `make test` installs it in a folder apart."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ppdp.models.formats.export import write_model
from tests.models.helpers import random_tokens, random_weights, reference_logits, tiny_spec

pytestmark = [pytest.mark.slow, pytest.mark.processes]
APART = Path(sys.prefix, "paddleformers")
SCRIPT = """
import sys, types, numpy, paddle
# Its Qwen3 module imports PaddleFleet, which is not on PyPI. The plain class there does not use it.
sys.modules["paddleformers.transformers.gpt_provider"] = types.SimpleNamespace(GPTModelProvider=object)
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM
from paddleformers.transformers.qwen3.modeling import Qwen3ForCausalLMDeprecated
for folder, kind in (("qwen3", Qwen3ForCausalLMDeprecated), ("ernie4_5", AutoModelForCausalLM)):
    config = AutoConfig.from_pretrained(folder)
    config.fuse_rms_norm, config._attn_implementation = False, "eager"  # the others have no CPU kernel
    model = kind.from_pretrained(folder, config=config, dtype="float32")
    model.eval()
    found = model(paddle.to_tensor(numpy.load("tokens.npy")), return_dict=True).logits
    numpy.save(folder, found.numpy())
"""


@pytest.mark.skipif(not APART.exists(), reason="run make test, which installs PaddleFormers")
def test_paddleformers_gives_the_same_logits(tmp_path):
    specs = {family: tiny_spec(family, lora={"rank": 2}) for family in ("qwen3", "ernie4_5")}
    np.save(tmp_path / "tokens.npy", tokens := random_tokens(1, 30))
    for family, spec in specs.items():
        write_model(spec, random_weights(spec).get, tmp_path / family, "hf")
    environment = {**os.environ, "PYTHONPATH": str(APART), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True, timeout=300)
    for family, spec in specs.items():
        expected = reference_logits(spec, random_weights(spec).get, tokens)
        np.testing.assert_allclose(np.load(tmp_path / f"{family}.npy"), expected, atol=2e-5 * np.abs(expected).max())

"""Some builds of torch come without `torch.distributed`."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT

WITHOUT_DISTRIBUTED = """
import sys

class Removing:
    def find_spec(self, name, *_):
        if name in ("torch.distributed", "torch.distributed.rpc"):  # each asks the C++ side whether it was built
            for entry in ("_c10d_init", "_rpc_init", "_dist_autograd_init"):
                vars(sys.modules["torch._C"]).pop(entry, None)

sys.meta_path.insert(0, Removing())
import pkgutil, importlib, torch, hf_padkit
assert not torch.distributed.is_available()
for module in pkgutil.walk_packages(hf_padkit.__path__, "hf_padkit."):
    if module.name not in ("hf_padkit.__main__", "hf_padkit.harness"):
        importlib.import_module(module.name)

from tests.support.zoo import tiny_model, token_rows
model, rows = tiny_model("llama"), token_rows([7, 3])
alone = [model(torch.tensor([ids])).logits[0] for ids in rows]
torch.testing.assert_close(hf_padkit.predict(model, None, rows), alone, atol=1e-4, rtol=0)
assert sorted(sum(hf_padkit.LengthGroupedBatchSampler([3, 1, 2], batch_size=2), [])) == [0, 1, 2]
"""


@pytest.mark.processes
@pytest.mark.slow
def test_padkit_imports_and_runs_without_distributed():
    done = subprocess.run([sys.executable, "-c", WITHOUT_DISTRIBUTED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

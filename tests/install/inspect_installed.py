"""Runs in a new environment: what the installed package ships, and the libraries that it loads."""

import os
import platform
import re
import sys
from pathlib import Path

import finegrad  # before torch, which must still end up with the only OpenMP runtime

# isort: split
import torch

print("Python", platform.python_version(), "with torch", torch.__version__, flush=True)
package = Path(finegrad.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert (package / "_native.pyi").exists()

torch.set_num_threads(3)
x = torch.rand(1024, 1024)
expected = x.tanh() @ x
threads = set(os.listdir("/proc/self/task"))
torch.testing.assert_close(finegrad.jit(lambda x: x.tanh() @ x)(x), expected)
assert set(os.listdir("/proc/self/task")) == threads, "finegrad started threads of its own"

loaded = set(re.findall(r"/.*\.so.*", Path("/proc/self/maps").read_text()))
(runtime,) = [path for path in loaded if re.search(r"/lib[gi]?omp\b", path)]
assert Path(runtime).is_relative_to(Path(torch.__file__).resolve().parent), runtime
if "--self-contained" in sys.argv:
    needed = [Path(path) for path in loaded if re.search(r"/lib(dnnl|hwy|OpenCL)\b", path)]
    assert needed
    assert all(path.parent.name == "finegrad.libs" for path in needed), needed

"""Writes paths.txt: each class and function that a program can name, and its path in a pickle.

Run it with a release, in the folder that is named for it.
"""

import importlib
import inspect
from pathlib import Path

import foothill

compat = Path(foothill.__file__).with_name("compat")
files = (path.relative_to(compat).with_suffix("") for path in sorted(compat.rglob("*.py")))
modules = [".".join(file.parts).removesuffix(".__init__") for file in files]
modules.remove("torch_npu.contrib.transfer_to_npu")  # It would change torch.
modules += ["torch.npu", "torch.npu.amp", "torch.npu.utils", "foothill", "foothill.testing"]

public_names = {}
for path in modules:
    module = importlib.import_module(path)
    for name in sorted({*vars(module), *getattr(module, "__all__", ())}):
        value = getattr(module, name)
        is_defined = inspect.isclass(value) or inspect.isfunction(value)
        if is_defined and value.__module__.startswith("foothill") and "<" not in value.__qualname__:
            public_names.setdefault(f"{value.__module__} {value.__qualname__}", f"{path} {name}")
public_names.pop("foothill._npu register", None)  # It was never a name for programs.
Path("paths.txt").write_text("".join(f"{a} {b}\n" for a, b in sorted(public_names.items())))

"""This is not the real fastecdsa. It is a placeholder from pulse-p2p, and any use of it raises.

libp2p requires fastecdsa, which has no Linux wheel and needs a C compiler and GMP to build. It uses
it only for secio, a retired handshake that pulse-p2p neither offers nor accepts, but imports it in
any case. So this module has the names that `import libp2p` looks up, and no cryptography.
"""

import sys
from types import ModuleType


def _refuse(*arguments: object, **options: object) -> None:
    raise NotImplementedError(
        "this fastecdsa is pulse-p2p's placeholder; for the real one, run "
        "`pip install --force-reinstall fastecdsa==2.3.2`"
    )


def _submodule(name: str, *functions: str) -> ModuleType:
    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}", __doc__)
    vars(module).update(dict.fromkeys(functions, _refuse))
    return module


curve = _submodule("curve", "Curve", "P256")
point = _submodule("point", "Point")
keys = _submodule("keys", "gen_private_key")
encoding = _submodule("encoding")
encoding.sec1 = _submodule("encoding.sec1", "SEC1Encoder")
encoding.util = _submodule("encoding.util", "int_bytelen")

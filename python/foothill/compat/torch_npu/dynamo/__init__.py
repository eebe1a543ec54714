"""Where upstream keeps torchair and npugraph_ex, and the backends' entry points."""

from foothill._torchair import backend as _backend

_npu_backend_entrypoint = _backend.torchair.get_npu_backend()
_npugraph_ex_backend_entrypoint = _backend.npugraph_ex.get_npu_backend()
_npugraphs_backend_entrypoint = _backend.npugraph_ex.get_npu_backend()

import npugraph_ex
import torchair

from foothill._support import aliases as _aliases

_aliases.alias_package(f"{__name__}.torchair", torchair)
_aliases.alias_package(f"{__name__}.npugraph_ex", npugraph_ex)

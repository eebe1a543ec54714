"""What stands in for the parts that a release of PyTorch lacks."""

import ctypes
import threading

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from foothill import _C
from foothill._torch import release

NEW_NAMES = [
    (module, name, since)
    for module, by_release in release._NEW_NAMES.items()
    for since, names in by_release.items()
    for name in names
]


@pytest.mark.parametrize(("module", "name", "since"), NEW_NAMES)
def test_a_missing_name_says_which_release_has_it(module, name, since):
    assert hasattr(module, name) == (torch.__version__ >= since)
    if not hasattr(module, name):
        with pytest.raises(AttributeError, match=f"'{name}': it needs PyTorch {since} or later"):
            getattr(module, name)


@pytest.mark.parametrize("module", release._NEW_NAMES)
def test_other_names_are_missing_as_before(module):
    with pytest.raises(AttributeError, match="has no attribute 'unheard_of'$"):
        module.unheard_of  # noqa: B018


def test_conditions_on_unknown_sizes_are_false():
    size = ShapeEnv().create_unbacked_symint()
    assert not release.guard_or_false(size == 3) and not release.guard_or_false(size != 3)
    assert release.guard_or_false(size + 1 > size)


def test_contiguity():
    x = torch.empty(2, 1, 3)
    for view in x, x.transpose(0, 1), x.transpose(0, 2), x[..., ::2], x[:0].mT, x[0].expand(4, 3):
        assert release.is_contiguous_or_false(view) == view.is_contiguous()


def test_muting_gloo_loses_no_other_threads_output(capfd):
    library = ctypes.CDLL("libstdc++.so.6")
    cout = ctypes.byref(ctypes.c_char.in_dll(library, "_ZSt4cout"))

    def write(text):
        library._ZNSo5writeEPKcl(cout, text, ctypes.c_long(len(text)))
        library._ZNSo3putEc(cout, ord("."))
        library._ZNSo5flushEv(cout)

    _C.mute_cout_in_this_thread(True)
    try:
        write(b"muted")
        other = threading.Thread(target=write, args=[b"other"])
        other.start()
        other.join()
    finally:
        _C.mute_cout_in_this_thread(False)
    write(b"after")
    assert capfd.readouterr().out == "other.after."

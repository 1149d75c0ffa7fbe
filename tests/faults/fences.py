"""Puts a kernel's tensors among values that show if it reads or writes beside them."""

import numpy as np

from tilec import dtypes

MARGIN = 16


def sentinel(dtype):
    return 99 if dtype.kind in "iu" else np.nan


def fenced(values, dtype, packed=False):
    """A view with a margin on each axis and aligned rows; if `packed`, with margins only at its two ends."""
    values = np.asarray(values).astype(dtypes.BY_NAME[dtype].numpy)
    shape = (values.size,) if packed or not values.ndim else values.shape
    whole = np.full([n + -n % MARGIN + 2 * MARGIN for n in shape], sentinel(values.dtype), values.dtype)
    view = whole[tuple(slice(MARGIN, MARGIN + n) for n in shape)].reshape(values.shape)
    view[...] = values
    return view


def blank(shape, dtype):
    return fenced(np.full(shape, sentinel(dtypes.BY_NAME[dtype].numpy)), dtype)


def _whole(view):
    """The bytes of the array that it is a view of, and its offset in them."""
    whole = view if view.base is None else view.base
    return whole.reshape(-1).view(np.uint8), view.ctypes.data - whole.ctypes.data if view.size else 0


def run_fenced(kernel, device, /, *positional, **keywords):
    """Outputs go by keyword. Fails if a byte changes beside any of the views."""
    arguments = {**dict(enumerate(positional)), **keywords}
    views = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
    wholes = {key: _whole(view) for key, view in views.items()}
    before = {key: whole.copy() for key, (whole, _) in wholes.items()}
    # From host arrays `gpu` copies back the elements alone, so the margins go along as PyTorch tensors.
    # PyTorch has no negative strides.
    moved = {}
    if device and all(stride >= 0 for view in views.values() for stride in view.strides):
        import torch

        for key, view in views.items():
            moved[key] = torch.from_numpy(before[key]).to(device, copy=True)
            strides = [stride // view.itemsize for stride in view.strides]
            typed = moved[key].view(getattr(torch, view.dtype.name))
            arguments[key] = typed.as_strided(view.shape, strides, wholes[key][1] // view.itemsize)
    kernel(*(arguments[i] for i in range(len(positional))), **{name: arguments[name] for name in keywords})
    for key, (whole, offset) in wholes.items():
        if moved:
            whole[...] = moved[key].cpu().numpy()
        if (view := views[key]).size:
            np.ndarray(view.shape, view.dtype, before[key], offset, view.strides)[...] = view
        assert np.array_equal(whole, before[key]), f"the kernel wrote beside its argument {key}"

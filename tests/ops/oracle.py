"""The operation and its gradients, written out in float64 NumPy. Shares no code with `ops`."""

import numpy as np


def pool(maps, connectome, pool_size, outputs):
    """The result, and a function from its gradient to the gradient of the maps."""
    per_output = len(connectome) // pool_size // outputs
    out = np.zeros((len(maps), outputs, *maps.shape[2:]))
    won = np.zeros(maps.shape, dtype=bool)
    output_of = np.zeros(len(connectome), dtype=int)
    for unit, members in enumerate(connectome.reshape(-1, pool_size)):
        first_largest = maps[:, members].argmax(axis=1)  # NumPy counts a NaN as the largest
        out[:, unit // per_output] += maps[:, members].max(axis=1)
        for slot, member in enumerate(members):
            won[:, member] = first_largest == slot
            output_of[member] = unit // per_output
    return out / per_output, lambda grad: np.where(won, grad[:, output_of] / per_output, 0)


NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def conv(x, weight, bias, connectome, pool_size, outputs, stride, sides, dilation, mode="zeros"):
    """The result, and a function from its gradient to those of the input, weight and bias.

    It takes any number of spatial axes. `sides` is the padding before and after each.
    """
    count, _, *kernel = weight.shape
    filters = count // x.shape[1]
    per_map = (count, *[1] * len(kernel))
    all_but_maps = (0, *range(2, x.ndim))

    # Number the pixels from 1, and pad the numbers. Zero stands for a padding zero.
    numbers = np.arange(1, x.size + 1).reshape(x.shape)
    widths = [(0, 0), (0, 0), *zip(sides[::2], sides[1::2], strict=True)]
    sources = np.pad(numbers, widths, NUMPY_MODES[mode]).repeat(filters, axis=1)
    repeated = np.append(0, x)[sources]

    def under(axis, tap):
        last_start = repeated.shape[2 + axis] - dilation[axis] * (kernel[axis] - 1)
        return slice(tap * dilation[axis], tap * dilation[axis] + last_start, stride[axis])

    windows = {tap: (..., *map(under, range(len(kernel)), tap)) for tap in np.ndindex(*kernel)}
    values = {tap: weight[:, 0, *tap].reshape(per_map) for tap in windows}
    maps = sum(values[tap] * repeated[window] for tap, window in windows.items())
    if bias is not None:
        maps = maps + bias.reshape(per_map)
    out, to_maps = pool(maps, connectome, pool_size, outputs)

    def gradients(grad):
        maps_grad = to_maps(grad)
        repeated_grad, weight_grad = np.zeros_like(repeated), np.zeros_like(weight)
        for tap, window in windows.items():
            weight_grad[:, 0, *tap] = (maps_grad * repeated[window]).sum(axis=all_but_maps)
            repeated_grad[window] += maps_grad * values[tap]
        by_number = np.bincount(sources.ravel(), repeated_grad.ravel(), minlength=x.size + 1)
        return by_number[1:].reshape(x.shape), weight_grad, maps_grad.sum(axis=all_but_maps)

    return out, gradients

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


def conv(x, weight, bias, connectome, pool_size, outputs, stride, sides, dilation):
    """The result, and a function from its gradient to those of the input, weight and bias."""
    top, bottom, left, right = sides
    padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)))
    count, _, *kernel = weight.shape
    filters = count // x.shape[1]
    repeated = padded.repeat(filters, axis=1)

    def under(axis, tap):
        last_start = padded.shape[2 + axis] - dilation[axis] * (kernel[axis] - 1)
        return slice(tap * dilation[axis], tap * dilation[axis] + last_start, stride[axis])

    taps = {(ky, kx): (..., under(0, ky), under(1, kx)) for ky, kx in np.ndindex(*kernel)}
    maps = sum(weight[:, 0, ky, kx, None, None] * repeated[at] for (ky, kx), at in taps.items())
    if bias is not None:
        maps = maps + bias[:, None, None]
    out, to_maps = pool(maps, connectome, pool_size, outputs)

    def gradients(grad):
        maps_grad = to_maps(grad)
        repeated_grad, weight_grad = np.zeros_like(repeated), np.zeros_like(weight)
        for (ky, kx), at in taps.items():
            weight_grad[:, 0, ky, kx] = (maps_grad * repeated[at]).sum(axis=(0, 2, 3))
            repeated_grad[at] += maps_grad * weight[:, 0, ky, kx, None, None]
        padded_grad = repeated_grad.reshape(*x.shape[:2], filters, *padded.shape[2:]).sum(axis=2)
        x_grad = padded_grad[..., top : top + x.shape[2], left : left + x.shape[3]]
        return x_grad, weight_grad, maps_grad.sum(axis=(0, 2, 3))

    return out, gradients

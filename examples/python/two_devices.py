"""A kernel on one device, a copy, and a kernel on another, with PyOpenCL arrays.

    python3 two_devices.py [FROM [TO]]

FROM and TO are indices from `clferry devices`.
"""

import sys

import clferry
import numpy as np
import pyopencl as cl
import pyopencl.array


def main() -> None:
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    chosen = [devices[int(index)] for index in sys.argv[1:3]]
    chosen += [devices[0], devices[-1]][len(chosen) :]
    a, b = (cl.CommandQueue(cl.Context([device])) for device in chosen)
    values = np.arange(1 << 20, dtype=np.uint32).reshape(1024, 1024)

    x = clferry.to_device(values, a) * np.uint32(3)
    y = pyopencl.array.empty(b, (512, 1024), np.uint32)
    report = clferry.copy(x[::2], y)  # It starts after the multiplication, with no wait of ours.
    result = clferry.to_host(y + np.uint32(5))

    if not np.array_equal(result, values[::2] * 3 + 5):
        sys.exit("the result is wrong")
    print(f"{result.size} values are right; {report.bytes} bytes went by {report.route}")


if __name__ == "__main__":
    main()

"""The package's exceptions, and the C API's codes that they stand for."""


class Error(RuntimeError):
    """A transfer could not be made. Bad arguments raise ValueError or TypeError instead."""


class DriverError(Error):
    """A driver failed, or a device did not answer in time. `code` is OpenCL's."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class CancelledError(Error):
    """The transfer was cancelled. Its destination may be partly written."""


class LayoutError(ValueError):
    """An array's layout cannot be moved as it is. The message says what to do."""


# What a wait raises when its work has ended with a failure.
FAILURES = (Error, ValueError, MemoryError)

_BY_CODE: dict[int, type[Exception]] = {
    -1: Error,  # CL_DEVICE_NOT_FOUND
    -6: MemoryError,  # CL_OUT_OF_HOST_MEMORY
    -8: ValueError,  # CL_MEM_COPY_OVERLAP
    -9: TypeError,  # CL_IMAGE_FORMAT_MISMATCH
    -30: ValueError,  # CL_INVALID_VALUE
    -34: ValueError,  # CL_INVALID_CONTEXT
    -59: Error,  # CL_INVALID_OPERATION
    -9000: CancelledError,
    -9001: LayoutError,
}


def from_code(code: int, message: str) -> Exception:
    return _BY_CODE[code](message) if code in _BY_CODE else DriverError(message, code)

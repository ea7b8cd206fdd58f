"""Switches a family of kernels off, with one warning, the first time that one of them fails."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpucopy.errors import brief
from gpucopy.memory import is_out_of_memory


class KernelError(Exception):
    """A kernel could not run, and its family is now off. The caller goes on in plain torch."""


class KernelFamily:
    """The kernels of one compiler. What breaks one of them, such as a missing header, usually breaks all."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_on = True
        self._passed: set[Callable[[], None]] = set()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Import, compile and launch kernels within this block. A failure leaves it as a `KernelError`."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):  # no fault of the kernel: the caller shrinks the work
                raise
            if self.is_on:
                self.is_on = False
                message = f"gpucopy's {self.name} kernels do not work here ({brief(error)}). "
                warnings.warn(message + "Plain torch takes over, which is slower.", stacklevel=3)
            raise KernelError(self.name) from error

    def passes(self, check: Callable[[], None]) -> bool:
        """Whether the family is still on after `check`, which runs once and raises if a kernel is wrong."""
        if self.is_on and check not in self._passed:
            with suppress(KernelError), self.guard():
                check()
                self._passed.add(check)
        return self.is_on

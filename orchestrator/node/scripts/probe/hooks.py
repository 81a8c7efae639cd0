"""The few functions that the probe wraps, for facts that cannot be read from outside. None changes what they do."""

import _thread
import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from . import endings, fork_safety
from .stacks import frames_from

C10D = "torch.distributed.distributed_c10d"
_TRANSFERS = ("recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "send", "sendall", "sendmsg", "sendto")
_COUNT_TRANSFERS_EVERY = 0.3


class Reporter(Protocol):
    """What the hooks report to: the probe's connection."""

    def report_torch(self) -> None: ...

    def report_joining(self, arguments: Mapping[str, Any]) -> None: ...

    def report_joined(self) -> None: ...

    def report_reaped(self, result: tuple[int, int]) -> None: ...


def install(probe: Reporter) -> None:
    when_torch_is_imported(lambda: _report_joining(probe))
    sys.exit = observed(sys.exit, before=lambda code=None: endings.note_exit(code))
    os.waitpid = observed(os.waitpid, after=probe.report_reaped)
    for name in _TRANSFERS:
        setattr(socket.socket, name, observed(getattr(socket.socket, name), after=_count_as_io))


def observed(function: Any, before: Any = None, after: Any = None) -> Any:
    """Wrap a function to call `before` with its arguments and `after` with its result, unseen in any traceback."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if before:
            _ignoring_errors(before, *args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if after:
            _ignoring_errors(after, result)
        return result

    return call


def on_first_call(owner: Any, names: Sequence[str], action: Callable[[], None]) -> None:
    """Run `action` when one of these methods is first called. That removes the hooks, so they may be on a hot path."""
    originals = {name: vars(owner)[name] for name in names}

    def before(*_: Any, **__: Any) -> None:
        for name, original in originals.items():
            setattr(owner, name, original)
        action()

    for name in names:
        setattr(owner, name, observed(getattr(owner, name), before))


def when_torch_is_imported(action: Callable[[], None]) -> None:
    if C10D in sys.modules:  # a .pth file was quicker
        _ignoring_errors(action)
    else:
        sys.meta_path.insert(0, _ImportHook(action))


def patch_c10d(name: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap a function of torch.distributed, in both modules that have it."""
    wrapped = wrap(getattr(sys.modules[C10D], name))
    for module in (sys.modules[C10D], sys.modules["torch.distributed"]):
        if hasattr(module, name):
            setattr(module, name, wrapped)


@contextlib.contextmanager
def no_lazy_imports() -> Iterator[None]:
    """Turn off torch's lazy imports for this thread.

    A dump of stacks asks for torch._inductor, which would import seconds' worth of modules behind the script.
    """
    torch, thread = vars(sys.modules["torch"]), _thread.get_ident()
    lazy = torch["__getattr__"]

    def for_other_threads(name: str) -> Any:
        if _thread.get_ident() == thread:
            raise AttributeError(name)
        return lazy(name)

    torch["__getattr__"] = for_other_threads
    try:
        yield
    finally:
        torch["__getattr__"] = lazy


class _ImportHook:
    """A finder for sys.meta_path that runs an action once torch.distributed has been imported."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != C10D:
            return None
        sys.meta_path.remove(self)
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)))
        spec.loader.exec_module = observed(spec.loader.exec_module, after=lambda _: self._action())
        return spec


def _report_joining(probe: Reporter) -> None:
    import inspect

    def wrap(init: Any) -> Any:
        def before(*args: Any, **kwargs: Any) -> None:
            _ignoring_errors(fork_safety.unset_for_huge_pages)
            probe.report_joining(inspect.signature(init).bind(*args, **kwargs).arguments)

        return observed(init, before, after=lambda _: probe.report_joined())

    probe.report_torch()
    patch_c10d("init_process_group", wrap)


def _count_as_io(moved: object) -> None:
    """Make a socket's traffic count as activity, by a write to /dev/null.

    The kernel counts a process's reads and writes, but not its send and recv.
    """
    global _counted_at
    if moved == b"" or moved == 0 or time.monotonic() - _counted_at < _COUNT_TRANSFERS_EVERY:
        return
    # wandb's threads poll its service all the time.
    if not any("/wandb/" in file for file, _, _ in frames_from(sys._getframe())):
        _counted_at = time.monotonic()
        with open(os.devnull, "wb", buffering=0) as nowhere:
            nowhere.write(b".")


_counted_at = 0.0


def _ignoring_errors(function: Any, /, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(Exception):
        function(*args, **kwargs)

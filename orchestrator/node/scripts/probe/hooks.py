"""The few functions that the probe wraps, for facts that cannot be read from outside. None changes what they do."""

import _thread
import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import endings, fork_safety
from .stacks import frames_from

if TYPE_CHECKING:
    from .connection import Probe

C10D = "torch.distributed.distributed_c10d"
_TRANSFERS = ("recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "send", "sendall", "sendmsg", "sendto")
_COUNT_TRANSFERS_EVERY = 0.3


def install(probe: "Probe") -> None:
    when_torch_is_imported(lambda: _report_joining(probe))
    sys.exit = observed(sys.exit, before=lambda code=None: endings.note_exit(code))
    # Only a rank's launcher learns how it ended.
    os.waitpid = observed(os.waitpid, after=probe.report_reaped)
    for name in _TRANSFERS:
        setattr(socket.socket, name, observed(getattr(socket.socket, name), after=_count_as_io))


def observed(function: Any, before: Any = None, after: Any = None) -> Any:
    """Calls `before` with the arguments and `after` with the result. It shows in no traceback."""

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
    """The hooks are gone after that, so these methods may be on a hot path."""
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
    wrapped = wrap(getattr(sys.modules[C10D], name))
    for module in (sys.modules[C10D], sys.modules["torch.distributed"]):
        if hasattr(module, name):
            setattr(module, name, wrapped)


@contextlib.contextmanager
def no_lazy_imports() -> Iterator[None]:
    """A dump of stacks asks for torch._inductor, which would import seconds' worth of modules behind the script."""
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


def _report_joining(probe: "Probe") -> None:
    import inspect

    def wrap(init: Any) -> Any:
        def before(*args: Any, **kwargs: Any) -> None:
            _ignoring_errors(fork_safety.unset_for_huge_pages)
            probe.report_joining(inspect.signature(init).bind(*args, **kwargs).arguments)

        return observed(init, before, after=lambda _: probe.report_joined())

    probe.report_torch()
    patch_c10d("init_process_group", wrap)


def _count_as_io(moved: object) -> None:
    """The kernel counts a process's reads and writes, but not its send and recv. A write to nowhere stands for them."""
    global _counted_at
    if moved == b"" or moved == 0 or time.monotonic() - _counted_at < _COUNT_TRANSFERS_EVERY:
        return
    # wandb's threads ask its service for news all the time.
    if not any("/wandb/" in file for file, _, _ in frames_from(sys._getframe())):
        _counted_at = time.monotonic()
        with open(os.devnull, "wb", buffering=0) as nowhere:
            nowhere.write(b".")


_counted_at = 0.0


def _ignoring_errors(function: Any, /, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(Exception):
        function(*args, **kwargs)

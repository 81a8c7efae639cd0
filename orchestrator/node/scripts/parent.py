"""The process that torchrun takes for a rank. It stands alone, beside the agent's socket and the rank's command.

It starts the real rank where torchrun's signals cannot reach it, sends its output and its exit status to the agent,
and then stays, so that torchrun never has a reason to end the other ranks or to close its store.
"""

import _thread
import os
import signal
import socket


def main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    local_rank = os.environ["LOCAL_RANK"]
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(f"{folder}/agent")
    streams = [os.open(os.devnull, os.O_RDONLY)]
    streams += [os.open(f"{folder}/{name}-{local_rank}", os.O_WRONLY) for name in ("stdout", "stderr")]
    with open(f"{folder}/command", "rb") as file:  # torchrun would take some of its words for options of its own
        dropped, *rest = file.read().split(b"\0")
    changes, command = rest[: rest.index(b"")], rest[rest.index(b"") + 1 :]
    variables = {name: value for name, value in os.environb.items() if not dropped or not name.startswith(dropped)}
    variables.update(change.partition(b"=")[::2] for change in changes)
    pid = os.posix_spawnp(
        command[0],
        command,
        {**variables, b"ORCHESTRATOR_LOCAL_RANK": local_rank.encode()},  # another launcher would change LOCAL_RANK
        file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
        setpgroup=0,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    for stream in streams:
        os.close(stream)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        hello = f'{{"role": "parent", "local_rank": {local_rank}, "pid": {pid}, "parent": {os.getpid()}}}\n'
        agent.sendall(hello.encode())
        _thread.start_new_thread(_report_exit, (pid, agent))
        agent.recv(1)
    finally:
        _end(pid)  # the agent is gone, and nobody else would


def _report_exit(pid: int, agent: socket.socket) -> None:
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    agent.sendall(f'{{"exit_code": {exit_code}}}\n'.encode())


def _end(pid: int) -> None:
    try:
        os.killpg(pid, signal.SIGKILL)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()

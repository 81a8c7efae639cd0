"""Programs that the agent copies out and starts, so they import nothing of it.

In the order that they run: `preloader.py` becomes torchrun, which starts one `parent.py` for each worker, which starts
the `train` command with `probe/` inside it. `transport_check.py` can run in place of that command.
"""

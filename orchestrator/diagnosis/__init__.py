"""Turns evidence into a verdict, and a verdict into an action. It has no I/O, no clock and only the standard library.

To follow a hang, read `evidence.py` (what is known of each rank), `waits.py` (who waits for whom), `stalls.py` (how
sure that is) and `hang_detector.py` (when to report it, and when to end the attempt). For a crash, read `exits.py`,
which matches output against `signatures.py`. Every verdict names one of the causes in `causes.py`.
"""

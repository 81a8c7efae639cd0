"""Mistakes that can be found before a job starts. Start at `keys.py`."""

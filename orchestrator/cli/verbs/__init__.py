"""One module for each verb, whose `command` is the verb and whose `command.__doc__` is its help.

`--help` imports all of them, so each imports what it needs inside `command`.
"""

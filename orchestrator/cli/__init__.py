"""The command line: the only client code that prints. Start at main.py, and then at a verb's file in verbs/."""

# No edit.
kind: none

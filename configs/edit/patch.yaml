# Makes the chosen part what it is for the sample's partner, which edit.source names.
kind: patch

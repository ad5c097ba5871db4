# Adds edit.scale times edit.vector to the chosen part.
kind: add

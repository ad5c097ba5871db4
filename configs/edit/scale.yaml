# Multiplies the chosen part by edit.scale.
kind: scale
